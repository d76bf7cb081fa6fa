"""The part of a diagnosis that is prompt text. It is kept in the ledger, not in the log, and shown only on request."""

from hashlib import sha256

from msgspec import Struct

from pxcache_core.agents.environment import Environment
from pxcache_core.diagnostics.diff import Excerpt
from pxcache_core.store.table import Table


class Detail(Struct, frozen=True, omit_defaults=True):
    excerpt: Excerpt | None = None  # at the event's divergence
    environment: Environment = Environment()
    miss_excerpt: Excerpt | None = None  # at the place of its miss, if that is another


DETAILS = Table(b"d", Detail)  # by event id


def project_hash(folder: str) -> str | None:
    """Return what an event holds in place of the agent's working directory, or None if it named none."""
    if not folder:
        return None
    return sha256(folder.encode(errors="replace")).hexdigest()
