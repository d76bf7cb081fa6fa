"""Drives the real coding agents through `pxcache run`, against a scripted provider and with no network."""
