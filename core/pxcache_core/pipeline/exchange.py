# forwards
from pxcache_core.conversation.exchange import Exchange as Exchange
from pxcache_core.conversation.exchange import Role as Role
