# forwards
from pxcache_addon.storage.history import History as History
from pxcache_addon.storage.history import HistoryError as HistoryError
