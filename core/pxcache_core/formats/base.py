# forwards
from pxcache_core.formats.fields import dig as dig
from pxcache_core.formats.fields import error_name as error_name
from pxcache_core.formats.fields import identifier as identifier
from pxcache_core.formats.fields import listed as listed
from pxcache_core.formats.fields import objects as objects
from pxcache_core.formats.fields import string as string
from pxcache_core.formats.fields import without as without
from pxcache_core.formats.fields import word as word
from pxcache_core.formats.parts import definition as definition
from pxcache_core.formats.parts import marker_of as marker_of
from pxcache_core.formats.parts import opaque as opaque
from pxcache_core.formats.parts import unmarked as unmarked
from pxcache_core.formats.parts import with_marker as with_marker
from pxcache_core.formats.wire import Messages as Messages
from pxcache_core.formats.wire import Wire as Wire
