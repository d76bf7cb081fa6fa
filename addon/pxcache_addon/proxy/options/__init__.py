"""The `pxcache_*` options: declared to mitmproxy, and read back as one checked value."""

from pxcache_addon.proxy.options.config import OWN_OPTIONS, Config
from pxcache_addon.proxy.options.declaring import PREFIX, adopt_deferred, declarations
from pxcache_addon.proxy.options.reading import read

__all__ = ["OWN_OPTIONS", "PREFIX", "Config", "adopt_deferred", "declarations", "read"]
