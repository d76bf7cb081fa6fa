# forwards
from pxcache_core.prompt.jsonio import as_bytes as encode
