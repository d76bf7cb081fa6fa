# forwards
from pxcache_core.typeset.cells import without_colours as without_colours
