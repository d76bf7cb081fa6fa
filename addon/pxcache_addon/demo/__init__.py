"""A simulated Anthropic Messages provider, with a prompt cache and the real one's refusals.

It shares no code with pxcache_core, so that it judges what the proxy sends independently.
"""

from pxcache_addon.demo.prompt import Call, Reply
from pxcache_addon.demo.server import Simulator

__all__ = ["Call", "Reply", "Simulator"]
