# forwards
from pxcache_addon.reporting.figures import Amount as Amount
from pxcache_addon.reporting.figures import Breakdown as Report
from pxcache_addon.reporting.figures import Figures as Totals
from pxcache_addon.reporting.figures import Missed as Missed
from pxcache_addon.reporting.figures import dearest_first as dearest_first
from pxcache_addon.reporting.figures import real_miss as real_miss
