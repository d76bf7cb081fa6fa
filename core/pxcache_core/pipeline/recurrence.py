# forwards
from pxcache_core.conversation.recurrence import WARMED as WARMED
from pxcache_core.conversation.recurrence import warm_up_key as warm_up_key
