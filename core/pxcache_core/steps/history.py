"""An index of what precedes a block, for the steps. It grows block by block, and is kept between requests."""

import re
from dataclasses import dataclass, field, replace

from pxcache_core.agents.content import tagged_spans, unwrap
from pxcache_core.agents.tools import Action, Use, shorten
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.steps.hidden_lines import HiddenLines
from pxcache_core.steps.pointers import LineIndex
from pxcache_core.steps.words import Words
from pxcache_core.store.records import COLLAPSE, IMAGE, MASK, RESTORE, Form, Head, Pointer

_STRAIGHT_AFTER = 2  # turns
_SHORTEST_SOURCE = 250
_OPENING_CHARS = 60
_UNCHANGED = re.compile(r"\b(?:unchanged|not (?:been )?(?:changed|modified)) since\b", re.IGNORECASE)
_LONGEST_UNCHANGED_NOTE = 600


def is_unchanged_note(block: Block, use: Use) -> bool:
    """Return whether the client answered a read by referring to its earlier answer."""
    return (
        use.action is Action.READ and len(block.text) < _LONGEST_UNCHANGED_NOTE and bool(_UNCHANGED.search(block.text))
    )


@dataclass
class HistoryIndex:
    tags: tuple[str, ...] = ()  # of turn metadata
    whole: bool = True  # false if earlier turns exist that were never seen
    chars: int = 0
    lines: LineIndex = field(default_factory=LineIndex)
    turn_meta: dict[str, tuple[str, Pointer]] = field(default_factory=dict)
    unseen_reads: dict[int, str] = field(default_factory=dict)  # call identity -> output that is not there as text
    _shortened: dict[int, int] = field(default_factory=dict)  # call identity -> the last turn for asking again
    _closed: int = -1  # the last turn that ran a command
    words: Words = field(default_factory=Words)
    _hidden: HiddenLines = field(default_factory=HiddenLines)

    def copy(self) -> "HistoryIndex":
        return replace(
            self,
            lines=self.lines.copy(),
            turn_meta=dict(self.turn_meta),
            unseen_reads=dict(self.unseen_reads),
            _shortened=dict(self._shortened),
            words=self.words.copy(),
            _hidden=self._hidden.copy(),
        )

    def asks_again(self, block: Block, use: Use) -> bool:
        """Return whether the agent has repeated a call straight after getting less than its whole text."""
        return block.turn <= self._shortened.get(use.identity, -1)

    def fetched_again(self, block: Block, use: Use, output: str) -> str:
        """Return the step that hid what a result's `output` holds, if the agent has asked for that again."""
        return self._hidden.fetched_again(block, use, output, self.lines, repeats=self.asks_again(block, use))

    def add_text(self, text: str) -> None:
        self.words.add(text)
        self.chars += len(text)

    def add_head(self, head: Head) -> None:
        if not (head.tools.drawing or head.system.drawing):
            for text in (*head.tools.seen, *head.system.seen):
                self.add_text(text)

    def add_other(self, block: Block) -> None:
        """Add a block that the chain does not cover, and so no pointer may name."""
        if block.kind is Kind.OPAQUE and block.name == "compaction":  # the provider drops all before it
            self.lines, self.turn_meta, self.words = LineIndex(), {}, Words()
            self._hidden = HiddenLines()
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
            for span in tagged_spans(text, tag):
                self.turn_meta[tag] = (text[span], Pointer(key))
        if len(text) >= _SHORTEST_SOURCE:
            self.lines.add(text, Pointer(key), "{call}", label)

    def add_call(self, block: Block, key: bytes, use: Use, lost: set[Pointer]) -> None:
        """Add the call behind a result. What it writes is as good a copy as what a read returns."""
        self.lines.calls[use.label] += 1
        if block.call and Pointer(key, in_call=True) not in lost:
            for name, value in block.call.arguments.items():
                if isinstance(value, str) and len(value) >= _SHORTEST_SOURCE:
                    self.lines.add(value, Pointer(key, in_call=True), f"the {shorten(name)} of {{call}}", use.label)

    def add_result(self, block: Block, key: bytes, use: Use, form: Form, lost: set[Pointer], hidden_at: int) -> None:
        """Add a result in its form. `hidden_at` is the turn of the epoch that last changed old blocks."""
        hidden = Pointer(key) in lost or form.drawing is not None
        hidden_by = MASK if MASK in form.steps else IMAGE if form.drawing else ""
        is_collapsed = hidden and Pointer(key, in_call=True) in lost
        self._hidden.add(block, use, form, hidden_by or (COLLAPSE if is_collapsed else ""))
        if use.changes_files:
            self._shortened.clear()
        elif not use.harmless and block.turn != self._closed:
            self._close_after(block.turn)
        if hidden or not form.keeps_lines:
            self._shortened[use.identity] = max(block.turn, hidden_at if MASK in form.steps else 0) + _STRAIGHT_AFTER
        else:
            self._shortened.pop(use.identity, None)
        is_read = use.action is Action.READ and not is_unchanged_note(block, use)
        if is_read or (RESTORE in form.steps and not hidden):
            self.unseen_reads.pop(use.identity, None)
        if is_read and (hidden or form.is_cut):
            self.unseen_reads[use.identity] = block.text
            self.chars += len(block.text)
        output, envelope = unwrap(form.text or block.text)
        if hidden:
            self.add_text(form.drawing.caption if form.drawing else "")
            if form.drawing and form.drawing.is_exact and (pages := Pointer(key, on_pages=True)) not in lost:
                self.lines.add(output, pages, "the images of {call}", use.label, is_whole=False)
            return
        self.add_text(output)
        if len(output) >= _SHORTEST_SOURCE and not envelope.shifts_lines:
            self.lines.add(output, Pointer(key), "the result of {call}", use.label, is_whole=form.keeps_lines)

    def _close_after(self, turn: int) -> None:
        """Stop taking later calls for repeats, since the command in `turn` may have changed their answers."""
        self._closed = turn
        waiting = ((identity, last) for identity, last in self._shortened.items() if last >= turn)
        self._shortened = {identity: last if last >= turn + _STRAIGHT_AFTER else turn for identity, last in waiting}
