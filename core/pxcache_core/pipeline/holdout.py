# forwards
from pxcache_core.conversation.holdout import HELD_OUT as HELD_OUT
from pxcache_core.conversation.holdout import TREATED as TREATED
