# forwards
from pxcache_core.steps.apply import Capabilities as Capabilities
from pxcache_core.steps.apply import AppliedForms as AppliedForms
from pxcache_core.steps.apply import chunk_digest as chunk_digest
from pxcache_core.steps.apply import call_index as call_index
from pxcache_core.steps.apply import apply_forms as apply_forms
