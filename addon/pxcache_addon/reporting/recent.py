# forwards
from pxcache_addon.web.recent_texts import RecentTexts as Store
