# forwards
from pxcache_addon.proxy.draining import Draining as Draining
