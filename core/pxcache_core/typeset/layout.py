"""The documented import path of `pxcache_core.rendering.layout`."""

from pxcache_core.rendering.layout import Layout, Page, lay_out, legend

__all__ = ["Layout", "Page", "lay_out", "legend"]
