# forwards
from pxcache_core.conversation.refusals import REFUSED as REFUSED
