"""The record of one request: a line of the event log. It holds no prompt text and no credential.

These shapes are stored and read by users' programs: add fields with defaults, and never rename one.
"""

from msgspec import Struct

from pxcache_core.diagnose.billing import Bill
from pxcache_core.diagnose.branches import Relation
from pxcache_core.diagnose.causes import Miss
from pxcache_core.diagnose.diff import Break
from pxcache_core.ledger.records import Gate
from pxcache_core.usage import Usage

EVENT_VERSION = 1


class Pages(Struct, frozen=True, omit_defaults=True):
    count: int
    pixels: int
    bytes: int
    missing_glyphs: dict[str, int] = {}
    terse_removed: int = 0


class LayerReport(Struct, frozen=True, omit_defaults=True, gc=False):
    """One of the client's blocks, and what became of it."""

    section: str
    index: int
    role: str
    kind: str
    stability: str  # static, history or dynamic
    sha256: str
    chars: int
    sent_chars: int
    name: str = ""
    steps: tuple[str, ...] = ()
    reason: str = ""  # why it had no steps
    id: str = ""  # for `pxcache recover`
    gate: Gate | None = None
    pages: Pages | None = None


class Prefixes(Struct, frozen=True):
    static_sha256: str
    full_sha256: str
    chars: int
    bytes: int


class Removed(Struct, frozen=True):
    """What one epoch, or all of a conversation's, took out of view."""

    results_masked: int = 0
    images_masked: int = 0
    inputs_masked: int = 0
    results_imaged: int = 0
    turns_collapsed: int = 0
    chars_collapsed: int = 0
    pages_collapsed: int = 0
    tokens_saved: int = 0


class EpochReport(Struct, frozen=True):
    trigger: str  # cold, pays or window
    removed: Removed
    chunks: tuple[str, ...]  # their hashes
    no_collapse: str = ""  # why there are none


class Event(Struct, kw_only=True):
    version: int = EVENT_VERSION
    id: str
    time: float
    kind: str  # turn, side, count, warmup, keep_alive, or skipped for a body that was passed on unread
    host: str
    format: str = ""
    model: str = ""
    profile: str = ""
    conversation: str = ""
    turn: int = 0
    outcome: str = "ok"  # ok, rejected, error or aborted
    status: int | None = None
    stop: str = ""
    error: str = ""
    skipped: str = ""  # why
    usage: Usage = Usage()
    hit_rate: float | None = None
    bill: Bill | None = None
    relation: Relation | None = None
    compared_with: str = ""  # an event id
    static_prefix_held: bool | None = None
    divergence: Break | None = None
    miss: Miss | None = None
    provider_diagnosis: str = ""
    cache_expires: float | None = None
    client: Prefixes | None = None
    sent: Prefixes | None = None
    instructions_sha256: str | None = None
    first_message_sha256: str | None = None
    unknown_tags: list[str] = []
    changed_tags: list[str] = []
    steps: list[str] = []  # those that this request took anew
    epoch: EpochReport | None = None
    no_epoch: str = ""  # why
    removed_in_conversation: Removed = Removed()
    pages: Pages | None = None
    chars_by_bucket: dict[str, int] = {}
    chars_per_token: dict[str, float] = {}
    warnings: list[str] = []
    layers: list[LayerReport] = []
