"""The documented import path of `pxcache_core.rendering.style`."""

from pxcache_core.rendering.style import PageStyle

__all__ = ["PageStyle"]
