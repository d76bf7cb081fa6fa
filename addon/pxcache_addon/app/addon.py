# forwards
from pxcache_addon.proxy.addon import Pxcache as Pxcache
