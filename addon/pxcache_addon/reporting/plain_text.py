# forwards
from pxcache_addon.reporting.diff_text import excerpt_rows as excerpt_rows
from pxcache_addon.reporting.table import Row as Row
from pxcache_addon.reporting.table import labelled as filled
from pxcache_addon.reporting.table import section as section
