# forwards
from pxcache_addon.offline.lane import Profile as Profile
