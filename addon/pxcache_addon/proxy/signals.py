# forwards
from pxcache_addon.proxy.flows import Head


def is_signed(request):
    return Head(request).is_signed


def has_checksum(request):
    return Head(request).has_checksum
