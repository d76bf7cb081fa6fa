# forwards
from pxcache_addon.files.reading import UnreadableFile as UnreadableFile
from pxcache_addon.files.reading import name_of as name_of
from pxcache_addon.files.reading import open_binary as open_binary
from pxcache_addon.files.reading import peek as peek
from pxcache_addon.files.reading import read_json as read_json
from pxcache_addon.files.reading import read_text as read_text
