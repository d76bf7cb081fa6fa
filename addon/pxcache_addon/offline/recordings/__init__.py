"""Readers for recorded LLM traffic: flow files, HAR, request bodies, agents' logs and conversations."""

from pxcache_addon.offline.recordings.reader import read_recording
from pxcache_addon.offline.recordings.recorded import Recorded

__all__ = ["Recorded", "read_recording"]
