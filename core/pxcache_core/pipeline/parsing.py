# forwards
from pxcache_core.conversation.reading import Reading as Parsed
