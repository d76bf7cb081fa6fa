# forwards
from pxcache_addon.proxy.access import is_fit_name as is_fit_name
from pxcache_addon.proxy.access import user_in as user_in
