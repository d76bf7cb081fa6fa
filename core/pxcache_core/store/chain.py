# forwards
from pxcache_core.ledger.chain import digest as digest
from pxcache_core.ledger.chain import turn_key as turn_key
from pxcache_core.ledger.chain import Chain as Chain
