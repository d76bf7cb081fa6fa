# forwards
from pxcache_addon.storage.opening import import_folder


class LogFollower:
    def __init__(self, history, folder):
        self.catch_up = lambda: sum(import_folder(history, folder, print))
