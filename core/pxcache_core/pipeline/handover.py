# forwards
from pxcache_core.conversation.replies import has_gone_on as has_gone_on
