"""The record of one request: a line of the event log. It holds no prompt text and no credential.

These shapes are stored and read by users' programs: add fields with defaults, and never rename one.
"""

from msgspec import Struct

from pxcache_core.diagnostics.billing import Bill
from pxcache_core.diagnostics.branches import Relation
from pxcache_core.diagnostics.causes import Miss
from pxcache_core.diagnostics.diff import Break
from pxcache_core.prompt.usage import Quota, Usage
from pxcache_core.store.records import ImagingDecision

EVENT_VERSION = 2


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
    gate: ImagingDecision | None = None
    pages: Pages | None = None
    form: str = ""  # the ledger's key for what its steps made of it

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.sha256, self.role, self.name


class LayerBase(Struct, frozen=True):
    """The earlier event that a logged event builds on, and how many layers of each section it takes from there."""

    event: str  # an event id of the same tenant
    tools: int = 0
    system: int = 0
    messages: int = 0


class FormKeys(Struct, frozen=True, omit_defaults=True):
    """The ledger's keys for those forms of a request that belong to no one layer."""

    head: str = ""
    note: str = ""
    epochs: tuple[str, ...] = ()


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
    thinking_dropped: int = 0


class EpochReport(Struct, frozen=True):
    trigger: str  # cold, pays or window
    removed: Removed
    chunks: tuple[str, ...]  # their hashes
    no_collapse: str = ""  # why there are none


class Rereads(Struct, frozen=True):
    """What it cost one request that the agent fetched again what a step had hidden."""

    step: str
    results: int  # in its newest turn
    tokens: int
    units: float
    usd: float | None


class Holdout(Struct, frozen=True):
    """A request's place in the holdout, and what is counted of it in both groups."""

    group: str  # treated or held_out
    draw: str
    typed: bool
    repeated_results: int


class Shadow(Struct, frozen=True):
    """The result of a shadow check."""

    request: str  # an event id
    steps: tuple[str, ...]
    unchecked: str = ""  # why
    differs: float | None = None
    repeat_differs: bool | None = None


class ToolUse(Struct, frozen=True):
    """The tools that a request defined, and those that its conversation has called."""

    sent: dict[str, int]  # the tokens of each definition
    called: list[str]
    usd: float | None  # what the definitions cost on this request


class Event(Struct, kw_only=True):
    version: int = EVENT_VERSION
    id: str
    time: float
    kind: str  # turn, side, count, warmup, keep_alive, shadow, or skipped for a body that was passed on unread
    host: str
    format: str = ""
    model: str = ""
    profile: str = ""
    tenant: str = ""
    tags: dict[str, str] = {}
    session: str = ""  # a hash of the client's own id for it
    subagent: bool = False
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
    rereads: list[Rereads] = []
    holdout: Holdout | None = None
    shadow: Shadow | None = None
    quota: list[Quota] = []
    tools: ToolUse | None = None
    forms: FormKeys | None = None
    warnings: list[str] = []
    base: LayerBase | None = None
    layers: list[LayerReport] = []  # with a `base`, only those that follow the shared ones in each section

    @property
    def is_request(self) -> bool:
        """Whether a request went out for it. Only a shadow check that could not be made sends none."""
        return not (self.shadow and self.skipped)
