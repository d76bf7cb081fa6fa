# forwards
from pxcache_core.typeset.style import Font as Font
from pxcache_core.typeset.style import PageStyle as PageStyle
