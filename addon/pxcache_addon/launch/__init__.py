"""Starts the proxy and points programs at it. What `pxcache run` imports from here loads no mitmproxy, for speed."""
