# forwards
from pxcache_core.conversation.match import response_key as response_key
