# forwards
from pxcache_core.ledger.scopes import last_continued as last_continued
from pxcache_core.ledger.scopes import MARK_EVERY_S as MARK_EVERY_S
