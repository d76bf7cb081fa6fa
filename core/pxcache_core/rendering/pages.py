# forwards
from pxcache_core.typeset.pages import draw as draw
