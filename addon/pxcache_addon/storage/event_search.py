# forwards
from pxcache_addon.storage.events import find_event


def logged_layers(folder, event):
    found = find_event(folder, event.id)
    return found.layers if found else []
