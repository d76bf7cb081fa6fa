# forwards
from pxcache_core.conversation.branch_store import BRANCHES as BRANCHES
from pxcache_core.conversation.branch_store import Branch as Branch
from pxcache_core.conversation.branch_store import BranchStore as BranchStore
from pxcache_core.conversation.branch_store import Parked as Parked
from pxcache_core.conversation.branch_store import cache_key as cache_key
from pxcache_core.conversation.branch_store import caller_of as caller_of
from pxcache_core.conversation.branch_store import is_latest as is_latest
from pxcache_core.conversation.branch_store import note_renewal as note_renewal
