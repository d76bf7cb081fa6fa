# forwards
from pxcache_core.typeset.layout import lay_out as lay_out
from pxcache_core.typeset.layout import legend as legend
