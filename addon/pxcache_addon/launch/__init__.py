"""Starts the proxy and points programs at it. `pxcache run` starts fast because it imports no mitmproxy."""
