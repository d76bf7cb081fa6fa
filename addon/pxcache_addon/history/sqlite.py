# forwards
from pxcache_addon.storage.history import SqliteHistory as open_history
