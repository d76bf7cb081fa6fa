# forwards
from pxcache_core.conversation.recalls import HistoryNeeded as HistoryNeeded
