"""The documented import paths of `pxcache_core.rendering`."""
