# forwards
from pxcache_addon.proxy.flows import Head


def has_api_key(request, host):
    return Head(request).has_api_key(host)
