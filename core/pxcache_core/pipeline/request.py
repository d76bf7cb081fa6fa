# forwards
from pxcache_core.conversation.request import Request as Request
