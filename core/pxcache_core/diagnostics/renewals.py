# forwards
from pxcache_core.own_requests.pauses import is_still_idle as is_still_idle
from pxcache_core.own_requests.pauses import plan_pause as plan_pause
