# forwards
from pxcache_core.costs.budget import RENEWALS
from pxcache_core.costs.budget import Caps as Caps

credit = RENEWALS.credit
