"""The one place that reads users' files, as people really save them."""

from pxcache_addon.files.json_text import json_values, read_json
from pxcache_addon.files.text import UnreadableFile, name_of, open_binary, peek, read_excerpt, read_text

__all__ = ["UnreadableFile", "json_values", "name_of", "open_binary", "peek", "read_excerpt", "read_json", "read_text"]
