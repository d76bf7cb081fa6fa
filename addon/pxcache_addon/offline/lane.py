# forwards
from pxcache_addon.offline.runner import Profile as Profile
