"""The documented import path of `pxcache_core.rendering.pages`."""

from pxcache_core.rendering.pages import draw

__all__ = ["draw"]
