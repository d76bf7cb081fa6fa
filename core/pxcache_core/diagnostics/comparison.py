"""What the client changed between an earlier request and this one, down to the character."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest

from msgspec import structs

from pxcache_core.agents.environment import Segment, describe_environment, segments, steady
from pxcache_core.conversation import similar
from pxcache_core.conversation.branch_store import Branch
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.measured import MeasuredLayers, reused_messages
from pxcache_core.diagnostics.diff import Break, Split, excerpt_at, first_difference, pair_tools, split_from
from pxcache_core.diagnostics.event import Relation
from pxcache_core.diagnostics.traces import PIECE_CHARS, LocatedChange, Traces
from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import BlockFingerprint, Layers, shared_length, static_length
from pxcache_core.steps.repair import RepairOptions, is_repairable, same_tools
from pxcache_core.store.records import REPAIR
from pxcache_core.store.view import LedgerView


class Comparison:
    """The client's request, whose layers are `layers`, beside an earlier one that is stored as `branch`."""

    def __init__(
        self,
        view: LedgerView,
        traces: Traces,
        exchange: Exchange,
        layers: MeasuredLayers,
        summary: bytes | None,
        branch: Branch,
    ) -> None:
        """`summary` is the digest of the request's message that stands for a compacted history, if it has one."""
        self.exchange = exchange
        self.layers = layers
        self.branch = branch
        self.shared = layers.shared_with(branch.client)
        self._earlier_head = static_length(branch.client)
        self.earlier_messages = len(branch.client) - self._earlier_head  # in layers, as are the next two
        self.messages = len(layers) - layers.head
        self.shared_messages = self._count_shared_messages()  # that open both, whatever their heads
        self.is_summarised = self._replaces_history(summary)
        self._view = view
        self._traces = traces
        self._changes: dict[str, LocatedChange | None] = {}  # by section

    def _count_shared_messages(self) -> int:
        if self.has_same_head:
            return self.shared - self.layers.head
        earlier = self.branch.client
        reused = reused_messages(earlier, self.layers)
        return reused + shared_length(earlier[self._earlier_head + reused :], self.layers[self.layers.head + reused :])

    def _replaces_history(self, summary: bytes | None) -> bool:
        if summary is None or self.exchange.match.resumed or self.messages >= self.earlier_messages:
            return False
        return all(layer.digest != summary for layer in self.branch.client)

    @cached_property
    def relation(self) -> Relation:
        layers = self.layers
        earlier = self.branch.client
        shared = self.shared
        if self.exchange.match.resumed:
            return Relation.CONTINUES
        if shared == len(earlier) == len(layers):
            return Relation.RETRY
        if shared == len(earlier):
            return Relation.EXTENDS
        if self.is_summarised or layers[-1].turn <= 0 or self.reminder:
            return Relation.DIVERGES
        completes_prefill = all(layer.role == "assistant" for layer in earlier[shared:])
        if shared == len(layers) or layers[shared].turn == layers[-1].turn or completes_prefill:
            return Relation.FORK
        return Relation.DIVERGES

    @property
    def has_same_head(self) -> bool:
        return self.shared >= self.layers.head == self._earlier_head

    @property
    def has_other_caller(self) -> bool:
        """Whether the earlier request had another credential or host, and so perhaps another cache."""
        return self.branch.caller not in (b"", self.exchange.request.caller)

    @property
    def is_repaired(self) -> bool:
        """Whether pxcache undid what the client changed in its head."""
        return self.exchange.turn is not None and REPAIR in self.exchange.turn.tried

    @property
    def holds_all_messages(self) -> bool:
        return self.shared_messages == self.earlier_messages

    @property
    def forks(self) -> bool:
        return self.relation is Relation.FORK or (self.relation is Relation.CONTINUES and not self.holds_all_messages)

    @cached_property
    def reminder(self) -> Layers:
        """The earlier request's closing reminder, if this request seems to lack it. Its text is not looked at."""
        start = max(self.shared_messages - 1, 0)  # only the end of the shared part matters
        earlier = self.branch.client[self._earlier_head + start :]
        return similar.dropped_reminder(earlier, self.layers[self.layers.head + start :])

    @cached_property
    def drops_reminder(self) -> bool:
        """Whether the messages differ only in that they lack the text which ended the earlier request."""
        change = self.change_from("messages")
        if change is None or not self.reminder:
            return False
        successor = self.layers[self.layers.head + self.shared_messages]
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

    @property
    def new_layers(self) -> list[BlockFingerprint]:
        """The layers whose text the earlier request did not have, as far as that can be told without a search."""
        earlier = self.branch.client
        new = self.layers[self.layers.head + self.shared_messages :]
        replaced = earlier[self._earlier_head + self.shared_messages :]
        if not self.has_same_head:
            new += self.layers[: self.layers.head]
            replaced += earlier[: self._earlier_head]
        known = {layer.digest for layer in replaced}
        return [layer for layer in new if layer.digest not in known]

    def reopens(self) -> bool:
        """Return whether the same agent sends the earlier opening again under another head, while that is cached.

        It is taken for the same agent if both heads are mostly alike and name the same folder.
        """
        is_same_opening = self.shared_messages == self.earlier_messages == self.messages
        if not is_same_opening or self.exchange.request.at > self.branch.sent_cache.expires:
            return False
        theirs = "\n".join(self.text_of(layer) for layer in self.branch.client if layer.section == "system")
        mine = "\n".join(block.text for block in self.exchange.prompt.system)
        return (
            _mostly_same(_tool_names(self.branch.client), _tool_names(self.layers))
            and _mostly_same(steady(theirs).split(), steady(mine).split())
            and describe_environment(theirs).folder == describe_environment(mine).folder
        )

    def text_of(self, layer: BlockFingerprint) -> str:
        """Return the text of one of the earlier request's layers, or of this one's head; empty if it is not known."""
        return self._head_texts.get(layer.digest) or self._traces.text(self._view, layer.digest) or ""

    @cached_property
    def _head_texts(self) -> dict[bytes, str]:
        return {block.digest: block.text for block in self.exchange.prompt.static}

    def locate(self, split: Split) -> LocatedChange:
        """Return the character at which the two requests part, given the layer."""
        return self._traces.locate(self._view, split, self.exchange.prompt.blocks[split.new.origin])

    def change_from(self, section: str) -> LocatedChange | None:
        """Return the client's first change in `section` or after it."""
        if section not in self._changes:
            self._changes[section] = self._find_change(section)
        return self._changes[section]

    def blame_from(self, section: str) -> LocatedChange | None:
        """Return the client's first change from `section` on, passing over drift that alone would be repaired.

        A clock line or a new tool order costs nothing by itself. With a real change further on, the client's own head
        goes out and the prefix breaks at the clock, yet the real change is what cost the money.
        """
        change = self.change_from(section)
        if change is None or change.found.section == "messages":
            return change
        if not (self.exchange.settings[RepairOptions].repair and self.exchange.match.inherited):
            return change
        section = change.found.section
        old = [layer for layer in self.branch.client[: self._earlier_head] if layer.section == section]
        new = {at: layer for at, layer in enumerate(self.layers[: self.layers.head]) if layer.section == section}
        if section == "tools":
            return self._unrepaired_tool(old, list(new.values())) or change
        return self._unrepaired_system_block(old, new) or change

    def _unrepaired_tool(self, old: Layers, new: Layers) -> LocatedChange | None:
        """Return the first tool that came, went or changed its meaning."""
        for was, now, _ in pair_tools([tool.name for tool in old], [tool.name for tool in new]):
            if now is not None:
                text = self.text_of(new[now])
                namesakes = [self.text_of(one) for one in old if one.name == new[now].name]
                if not any(same_tools([earlier], [text]) for earlier in namesakes if earlier):
                    return _change(now, new[now], "" if was is None else self.text_of(old[was]), text)
            elif was is not None:
                return _change(was, old[was], self.text_of(old[was]), "")
        return None

    def _unrepaired_system_block(self, old: Layers, new: dict[int, BlockFingerprint]) -> LocatedChange | None:
        for at, (was, now) in enumerate(zip_longest(old, new.values()), min(new, default=0)):
            old_text = self.text_of(was) if was else ""
            new_text = self.text_of(now) if now else ""
            if not is_repairable(old_text, new_text):
                return _change(at, now or was, _with_drift_of(new_text, old_text), new_text)
        return None

    def _find_change(self, section: str) -> LocatedChange | None:
        continues = self.relation is Relation.CONTINUES
        if self.shared == len(self.branch.client) or not (continues or self.relation is Relation.DIVERGES):
            return None
        if section == "messages" and self.holds_all_messages:
            return None
        split = split_from(self.branch.client, self.layers, section)
        if split is None or (continues and split.found.section == "messages"):
            return None
        if split.new.origin < 0:
            return LocatedChange(split.found)
        if split.found.section == "messages" and self.reminder:  # name it, and not the reply that stands in its place
            found = structs.replace(split.found, index=split.old.index, role=split.old.role, name=split.old.name)
            split = split._replace(found=found)
        return self.locate(split)


def _tool_names(layers: Layers) -> list[str]:
    return [layer.name for layer in layers if layer.kind is Kind.TOOL]


def _mostly_same(one: Sequence[str], other: Sequence[str]) -> bool:
    return 2 * (Counter(one) & Counter(other)).total() >= max(len(one), len(other))


def _with_drift_of(now: str, was: str) -> str:
    """Return the earlier text with the later one's clocks, so that the two first differ at a real change."""

    def current(old: Segment, new: Segment) -> str:
        return new.text if is_repairable(old.text, new.text) else old.text

    old = list(segments(was))
    paired = list(map(current, old, segments(now)))
    return "\n".join([*paired, *(segment.text for segment in old[len(paired) :])])


def _change(at: int, layer: BlockFingerprint, was: str, now: str) -> LocatedChange:
    offset = first_difference(was, now)
    found = Break(at, layer.section, layer.index, layer.role, layer.name, offset)
    return LocatedChange(found, excerpt_at(was, now, offset))
