# forwards
from pxcache_addon.files.context_pack import RecentPack as RecentPack
