# forwards
from pxcache_core.formats.parts import REDACTED as REDACTED
from pxcache_core.formats.parts import redacted as redacted
