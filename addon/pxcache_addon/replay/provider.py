# forwards
from pxcache_addon.offline.provider import Answer as Answer
from pxcache_addon.offline.provider import Provider as Provider
