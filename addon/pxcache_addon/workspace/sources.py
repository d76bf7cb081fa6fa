# forwards
from pxcache_addon.files.sources import gather as gather
