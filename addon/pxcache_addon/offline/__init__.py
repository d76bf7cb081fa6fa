"""Prices recorded traffic and agents' logs without a proxy, for `pxcache replay` and `pxcache audit`."""
