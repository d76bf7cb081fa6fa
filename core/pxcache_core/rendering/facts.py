# forwards
from pxcache_core.typeset.facts import fact_sheet as fact_sheet
