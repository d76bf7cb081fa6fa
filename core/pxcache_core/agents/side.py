# forwards
from pxcache_core.agents.tasks import is_side_request as is_side_request
