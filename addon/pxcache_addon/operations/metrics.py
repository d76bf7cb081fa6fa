# forwards
from pxcache_addon.proxy.metrics import Metrics as Metrics
