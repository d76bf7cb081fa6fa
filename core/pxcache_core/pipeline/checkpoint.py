"""What a conversation's last request left in memory, so that the next one costs time only for what is new.

A checkpoint is a cache of the ledger and is never stored. Losing one changes no byte.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec import Struct, structs

from pxcache_core.agents.tools import Use
from pxcache_core.formats.base import Messages
from pxcache_core.pipeline.check import has_oversized_image, image_problems
from pxcache_core.pipeline.parsing import Parsed, ParsedPrefix
from pxcache_core.prompt.blocks import Block
from pxcache_core.prompt.lru import Lru
from pxcache_core.prompt.memo import PrefixMemo
from pxcache_core.steps.history import HistoryIndex
from pxcache_core.steps.recall import NOTHING_HIDDEN, HiddenContent, hidden_in
from pxcache_core.steps.step import Context
from pxcache_core.store.assemble import AppliedForms, apply_forms, assemble
from pxcache_core.store.lineage import Known, Lineage
from pxcache_core.store.records import Epoch, Form, Forms, Head, Note, Turn
from pxcache_core.store.session import tenant_prefix

_MEMORY = 48 * 2**20  # for all checkpoints, or for the newest alone if that takes more
_MOST_WEIGHT = 160 * 2**20
_LEAST_WEIGHT = _MEMORY // 128  # so that there are few prefixes to compare with
# Roughly, in bytes of memory: for a byte of the body, a block, and a character in the history index.
_BYTE_WEIGHT, _BLOCK_WEIGHT, _CHAR_WEIGHT = 4, 2500, 4
_BRACKET_WEIGHT = 200


@dataclass
class Changes:
    """What one request adds to the forms that it inherits."""

    forms: dict[int, Form] = field(default_factory=dict)  # by block index
    head: Head | None = None
    told: dict[str, str] = field(default_factory=dict)
    note: Note | None = None
    note_waits: bool = False  # for a later request, since this one cannot take it
    drops_notes: bool = False  # the earlier notes no longer go out
    epoch: Epoch | None = None
    no_epoch: str = ""  # why there is none
    steps: set[str] = field(default_factory=set)
    originals: dict[str, str] = field(default_factory=dict)  # by recovery id

    def over(self, forms: Forms) -> Forms:
        earlier = () if self.drops_notes else forms.notes
        notes = (*earlier, *filter(None, [self.note]))
        epochs = (*forms.epochs, *filter(None, [self.epoch]))
        return Forms(forms.blocks | self.forms, self.head or forms.head, notes, epochs)


class Checkpoint(Struct, frozen=True, kw_only=True):
    """A request with forms applied."""

    parsed: Parsed
    lineage: Lineage
    forms: Forms
    applied: AppliedForms
    sent: list[Block]  # without pxcache's breakpoints
    uses: Mapping[bytes, Use]
    totals: PrefixMemo  # token sums, prefix hashes and reports, which are worked out when first needed
    settled: int = 0  # the client's blocks before this index go out as they did in the last request
    messages: Messages = Messages()  # as last written
    turn: Turn | None = None  # once it is stored
    index: HistoryIndex | None = None
    held: HiddenContent = NOTHING_HIDDEN  # of the turns that a delta leaves to the provider

    def hidden_content(self) -> HiddenContent:
        """Return all that is hidden in the conversation, as far as this request and those before it show."""
        own = dict(hidden_in(self.parsed.prompt.blocks, self.applied, self.forms.head))
        return self.held._replace(by_id={**self.held.by_id, **own})

    def as_known(self, shared: int) -> Known | None:
        if self.turn is None:
            return None
        keys, first = self.lineage.chain.keys, self.turn.first_changed
        form = (
            next((self.forms.blocks[index] for index in reversed(keys) if keys[index] == first), None)
            if first
            else None
        )
        lineage, head = self.lineage, (self.lineage.tools, self.lineage.system)
        return Known(lineage.key, self.turn, self.forms, form, 0 if lineage.chain.is_legacy else shared, head)


def advance(checkpoint: Checkpoint, forms: Forms, context: Context) -> Checkpoint:
    """Return the checkpoint under `forms`. This is the one place that applies them, from the settled blocks on."""
    prompt, chain, capabilities, earlier = context.prompt, context.chain, context.capabilities, checkpoint.applied
    start = checkpoint.settled
    is_alike = earlier.capabilities == capabilities and forms.epochs == checkpoint.forms.epochs
    is_alike &= forms.notes[: len(checkpoint.forms.notes)] == checkpoint.forms.notes
    edges = (epoch.turn if epoch.thinking_before else epoch.edge for epoch in forms.epochs)
    if start and not (is_alike and max(edges, default=-1) < prompt.blocks[start].turn):
        start = 0
    applied = apply_forms(prompt, chain, forms, capabilities, earlier, start)
    sent = assemble(prompt, chain, forms, applied, checkpoint.sent, start)
    if capabilities.reads_pages and not _has_room(sent, context):
        # The client has added images of its own, or the model has changed: text is the only way to fit.
        applied, start = apply_forms(prompt, chain, forms, capabilities._replace(reads_pages=False)), 0
        sent = assemble(prompt, chain, forms, applied)
    return structs.replace(checkpoint, forms=forms, applied=applied, sent=sent, settled=start)


def _has_room(blocks: list[Block], context: Context) -> bool:
    """Return whether the images fit. Too many images are a risk, but voiding thinking is a sure refusal."""
    if context.frozen:
        return not has_oversized_image(blocks, context.model)
    return not any(image_problems(blocks, context.model))


class Checkpoints:
    """The newest checkpoint of each conversation, in a bounded part of memory, by tenant and turn key."""

    def __init__(self) -> None:
        self._recent: Lru[tuple[str, bytes], Checkpoint] = Lru(_MEMORY)

    def prefixes(self, tenant: str) -> dict[bytes, ParsedPrefix]:
        own = (one for one in self._recent.values() if one.parsed.request.tenant == tenant)
        return {one.lineage.key: one.parsed.prefix for one in own if one.parsed.prefix}

    def get(self, tenant: str, key: bytes) -> Checkpoint | None:
        return self._recent.get((tenant, key))

    def take(self, tenant: str, key: bytes) -> Checkpoint | None:
        """Remove and return a checkpoint. Only the thread that took it may add to its history index."""
        return self._recent.pop((tenant, key))

    def forget(self, prefix: bytes) -> None:
        self._recent.drop_where(lambda key: tenant_prefix(key[0]) == prefix)

    def publish(self, checkpoint: Checkpoint) -> None:
        parsed, index = checkpoint.parsed, checkpoint.index
        weight = _BYTE_WEIGHT * len(parsed.request.body) + _BLOCK_WEIGHT * len(parsed.prompt.blocks)
        weight += _BRACKET_WEIGHT * parsed.brackets + (_CHAR_WEIGHT * index.chars if index else 0)
        weight += checkpoint.held.size
        if weight <= _MOST_WEIGHT:
            self._recent.put((parsed.request.tenant, checkpoint.lineage.key), checkpoint, max(weight, _LEAST_WEIGHT))
