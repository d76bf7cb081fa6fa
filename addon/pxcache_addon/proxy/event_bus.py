# forwards
from pxcache_addon.proxy.reports import Report as Report
