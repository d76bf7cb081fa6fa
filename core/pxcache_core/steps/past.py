"""What precedes a block, as the steps need to know it. It grows block by block, and is kept between requests."""

import re
from dataclasses import dataclass, field, replace

from pxcache_core.content import unwrap
from pxcache_core.ledger.records import Form, Pointer
from pxcache_core.prompt import Block, Kind
from pxcache_core.settings import Step
from pxcache_core.steps import turn_meta
from pxcache_core.steps.repeats import LineIndex
from pxcache_core.steps.words import Words
from pxcache_core.tools import Action, Use, shorten

_STRAIGHT_AFTER = 2  # turns
_SHORTEST_SOURCE = 250
_OPENING_CHARS = 60
_UNCHANGED = re.compile(r"\b(?:unchanged|not (?:been )?(?:changed|modified)) since\b", re.IGNORECASE)
_LONGEST_UNCHANGED_NOTE = 600


def is_unchanged_note(block: Block, use: Use) -> bool:
    """Whether the client answered a read by referring to its earlier answer."""
    return (
        use.action is Action.READ and len(block.text) < _LONGEST_UNCHANGED_NOTE and bool(_UNCHANGED.search(block.text))
    )


@dataclass
class Past:
    tags: tuple[str, ...]
    whole: bool = True  # false if earlier turns exist that were never seen
    chars: int = 0
    lines: LineIndex = field(default_factory=LineIndex)
    turn_meta: dict[str, tuple[str, Pointer]] = field(default_factory=dict)
    unseen_reads: dict[int, str] = field(default_factory=dict)  # call identity -> output that is not there as text
    _shortened: dict[int, int] = field(default_factory=dict)  # call identity -> the last turn for asking again
    _closed: int = -1  # the last turn that ran a command
    words: Words = field(default_factory=Words)

    def copy(self) -> "Past":
        return replace(
            self,
            lines=self.lines.copy(),
            turn_meta=dict(self.turn_meta),
            unseen_reads=dict(self.unseen_reads),
            _shortened=dict(self._shortened),
            words=self.words.copy(),
        )

    def asks_again(self, block: Block, use: Use) -> bool:
        """Whether the agent has repeated a call straight after getting less than its whole text."""
        return block.turn <= self._shortened.get(use.identity, -1)

    def add_text(self, text: str) -> None:
        self.words.add(text)
        self.chars += len(text)

    def add_other(self, block: Block) -> None:
        """A block that the chain does not cover, and so no pointer may name."""
        if block.kind is Kind.OPAQUE and block.name == "compaction":  # the provider drops all before it
            self.lines, self.turn_meta, self.words = LineIndex(), {}, Words()
        elif block.kind is not Kind.THINKING:
            self.add_text(block.text)

    def add_message(self, block: Block, key: bytes, form: Form, lost: set[Pointer]) -> None:
        text = form.text or block.text
        label = f'user message that starts "{shorten(text.lstrip()[:_OPENING_CHARS])}"'
        self.lines.calls[label] += 1  # counted like calls, since messages can open alike
        if form.drawing or Pointer(key) in lost:
            return
        self.add_text(text)
        for tag in self.tags:
            for span in turn_meta.spans(text, tag):
                self.turn_meta[tag] = (span, Pointer(key))
        if len(text) >= _SHORTEST_SOURCE:
            self.lines.add(text, Pointer(key), "{call}", label)

    def ask(self, block: Block, key: bytes, use: Use, lost: set[Pointer]) -> None:
        """A result's call. What it writes is as good a copy as what a read returns."""
        self.lines.calls[use.label] += 1
        if block.call and Pointer(key, in_call=True) not in lost:
            for name, value in block.call.arguments.items():
                if isinstance(value, str) and len(value) >= _SHORTEST_SOURCE:
                    self.lines.add(value, Pointer(key, in_call=True), f"the {shorten(name)} of {{call}}", use.label)

    def add_result(self, block: Block, key: bytes, use: Use, form: Form, lost: set[Pointer], hidden_at: int) -> None:
        """`hidden_at` is the turn of the epoch that last changed old blocks."""
        hidden = Pointer(key) in lost or form.drawing is not None
        if use.changes_files:
            self._shortened.clear()
        elif not use.harmless and block.turn != self._closed:
            self._close_after(block.turn)
        if hidden or (form.steps and Step.RESTORE not in form.steps):
            self._shortened[use.identity] = (
                max(block.turn, hidden_at if Step.MASK in form.steps else 0) + _STRAIGHT_AFTER
            )
        else:
            self._shortened.pop(use.identity, None)
        if use.action is Action.READ and (form.steps or not is_unchanged_note(block, use)):
            self.unseen_reads.pop(use.identity, None)
            if (hidden or Step.BUDGET in form.steps) and not is_unchanged_note(block, use):
                self.unseen_reads[use.identity] = block.text
                self.chars += len(block.text)
        if hidden:
            self.add_text(form.drawing.caption if form.drawing else "")
            return
        output, _ = unwrap(form.text or block.text)
        self.add_text(output)
        if len(output) >= _SHORTEST_SOURCE:
            self.lines.add(output, Pointer(key), "the result of {call}", use.label)

    def _close_after(self, turn: int) -> None:
        """A call after a command in `turn` may be asking for something new; one beside it still asks again."""
        self._closed = turn
        waiting = ((identity, last) for identity, last in self._shortened.items() if last >= turn)
        self._shortened = {identity: last if last >= turn + _STRAIGHT_AFTER else turn for identity, last in waiting}
