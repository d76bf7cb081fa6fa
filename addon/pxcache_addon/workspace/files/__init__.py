"""Reads users' files, whatever their encoding, line ends and compression."""

from pxcache_addon.workspace.files.json_text import json_values, read_json
from pxcache_addon.workspace.files.text import UnreadableFile, name_of, open_binary, peek, read_excerpt, read_text

__all__ = ["UnreadableFile", "json_values", "name_of", "open_binary", "peek", "read_excerpt", "read_json", "read_text"]
