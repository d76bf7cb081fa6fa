# forwards
from pxcache_core.agents.tasks import asks_for_summary as asks_for_summary
