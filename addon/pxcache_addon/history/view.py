# forwards
from pxcache_addon.storage.history_view import GROUPINGS as GROUPINGS
from pxcache_addon.storage.history_view import ConversationSummary as Conversation
from pxcache_addon.storage.history_view import View as View
