# forwards
import msgspec

from pxcache_addon.storage.event_log import read_events as read_events
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.layer_sharing import whole_layers


def read_events_backwards(folder):
    return reversed(list(read_events(folder)))


def find_event(folder, start_of_id=""):
    events = {event.id: event for event in read_events(folder)}
    found = next((event for event in reversed(events.values()) if event.id.startswith(start_of_id)), None)
    return found and msgspec.structs.replace(found, base=None, layers=whole_layers(found, events.get) or [])


def event_on_line(line):
    return msgspec.structs.replace(msgspec.json.decode(line, type=Event), layers=[])
