# forwards
from pxcache_addon.storage.folder import HISTORY_FILE as FILE_NAME
from pxcache_addon.storage.statusline import session_key as session_key
