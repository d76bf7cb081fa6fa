"""Readers for recorded LLM traffic: flow files, HAR, request bodies, Claude Code transcripts and conversations."""

from pxcache_addon.recordings.reader import read_recording
from pxcache_addon.recordings.recorded import Recorded

__all__ = ["Recorded", "read_recording"]
