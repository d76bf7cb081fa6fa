# forwards
from pxcache_addon.proxy.flows import TENANT as TENANT
from pxcache_addon.proxy.flows import is_forwarded as is_forwarded
from pxcache_addon.proxy.flows import tenant_of as tenant_of
