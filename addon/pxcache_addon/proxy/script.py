"""The script for `mitmdump -s` where pxcache is an installed package."""

from pxcache_addon.proxy.addon import Pxcache

addons = [Pxcache()]
