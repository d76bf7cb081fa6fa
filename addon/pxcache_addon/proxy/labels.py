# forwards
from pxcache_addon.proxy.flows import TAGS as TAGS
