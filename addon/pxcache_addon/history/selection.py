# forwards
from pxcache_addon.storage.history_view import Selection as Selection
from pxcache_addon.storage.history_view import parse_time as parse_time
