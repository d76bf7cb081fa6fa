# forwards
from pxcache_core.steps.settings import PROFILES as PROFILES
from pxcache_core.steps.settings import GeneralOptions as GeneralOptions
from pxcache_core.steps.settings import HoldoutOptions as HoldoutOptions
from pxcache_core.steps.settings import STEP_NAMES as STEP_NAMES
from pxcache_core.steps.settings import GROUPS as GROUPS
from pxcache_core.steps.settings import OPTIONS as OPTIONS
from pxcache_core.steps.settings import Settings as Settings
