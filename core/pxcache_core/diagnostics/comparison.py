"""What the client changed between an earlier request and this one, down to the character."""

from functools import cached_property

from msgspec import structs

from pxcache_core.conversation import similar
from pxcache_core.conversation.branch_store import Branch
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.measured import MeasuredLayers
from pxcache_core.diagnostics.branches import shared_messages
from pxcache_core.diagnostics.diff import split_from
from pxcache_core.diagnostics.event import Relation
from pxcache_core.diagnostics.traces import PIECE_CHARS, LocatedChange, Traces
from pxcache_core.diagnostics.unrepaired import first_unrepaired
from pxcache_core.ledger.records import REPAIR
from pxcache_core.ledger.view import LedgerView
from pxcache_core.prompt.layers import BlockFingerprint, Layers, messages_of, static_length
from pxcache_core.steps.repair import RepairOptions


class Comparison:
    """The client's request, whose layers are `layers`, beside the earlier one that is stored as `branch`."""

    def __init__(
        self,
        view: LedgerView,
        traces: Traces,
        exchange: Exchange,
        layers: MeasuredLayers,
        branch: Branch,
        relation: Relation,
    ) -> None:
        self.exchange = exchange
        self.layers = layers
        self.branch = branch
        self.relation = relation
        self.shared = layers.shared_with(branch.client)
        self._view = view
        self._traces = traces
        self._changes: dict[str, LocatedChange | None] = {}  # by section

    @property
    def has_same_head(self) -> bool:
        return self.shared >= static_length(self.layers) == static_length(self.branch.client)

    @property
    def has_other_caller(self) -> bool:
        """Whether the earlier request had another credential or host, and so perhaps another cache."""
        return self.branch.caller not in (b"", self.exchange.request.caller)

    @property
    def is_repaired(self) -> bool:
        """Whether pxcache undid what the client changed in its head."""
        return self.exchange.turn is not None and REPAIR in self.exchange.turn.tried

    @cached_property
    def holds_all_messages(self) -> bool:
        if self.shared == len(self.branch.client):
            return True
        return shared_messages(self.branch.client, self.layers) == len(messages_of(self.branch.client))

    @property
    def forks(self) -> bool:
        return self.relation is Relation.FORK or (self.relation is Relation.CONTINUES and not self.holds_all_messages)

    @cached_property
    def drops_reminder(self) -> bool:
        """Whether the messages differ only in that they lack the text which ended the earlier request."""
        change = self.change_from("messages")
        if change is None or not self._reminder:
            return False
        successor = messages_of(self.layers)[len(messages_of(self.branch.client)) - len(self._reminder)]
        kept_chars = change.found.offset or 0
        if not change.found.exact:
            kept_chars += PIECE_CHARS
        return successor.role == "assistant" or kept_chars >= successor.chars

    @property
    def succeeds(self) -> bool:
        """Whether this request takes the earlier one's place. Under another head it may be another agent's."""
        change = self.change_from("tools")
        keeps_head = change is None or change.only_clock or change.found.section == "messages" or self.is_repaired
        return keeps_head and (self.holds_all_messages or self.drops_reminder)

    def change_from(self, section: str) -> LocatedChange | None:
        """Return the client's first change in `section` or after it."""
        if section not in self._changes:
            self._changes[section] = self._find_change(section)
        return self._changes[section]

    def blame_from(self, section: str) -> LocatedChange | None:
        """Return the client's first change from `section` on, passing over drift that alone would be repaired."""
        change = self.change_from(section)
        if change is None or change.found.section == "messages":
            return change
        if not (self.exchange.settings[RepairOptions].repair and self.exchange.match.inherited):
            return change
        own = {block.digest: block.text for block in self.exchange.prompt.static}

        def text_of(layer: BlockFingerprint) -> str:
            return own.get(layer.digest) or self._traces.text(self._view, layer.digest) or ""

        return first_unrepaired(change.found.section, self.branch.client, self.layers, text_of) or change

    @cached_property
    def _reminder(self) -> Layers:
        return similar.dropped_reminder(messages_of(self.branch.client), messages_of(self.layers))

    def _find_change(self, section: str) -> LocatedChange | None:
        continues = self.relation is Relation.CONTINUES
        if self.shared == len(self.branch.client) or not (continues or self.relation is Relation.DIVERGES):
            return None
        split = split_from(self.branch.client, self.layers, section)
        if split is None or (continues and split.found.section == "messages"):
            return None
        if split.new.origin < 0:
            return LocatedChange(split.found)
        if split.found.section == "messages" and self._reminder:  # name it, and not the reply that stands in its place
            found = structs.replace(split.found, index=split.old.index, role=split.old.role, name=split.old.name)
            split = split._replace(found=found)
        return self._traces.locate(self._view, split, self.exchange.prompt.blocks[split.new.origin])
