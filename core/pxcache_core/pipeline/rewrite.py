# forwards
from pxcache_core.conversation.exchange import Fallback as Fallback
