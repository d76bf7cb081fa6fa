# forwards
from pxcache_addon.storage.opening import history_of as history_of
