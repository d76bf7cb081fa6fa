"""The lines that cuts, stubs and pages took out of view, and whether a new result fetches them again."""

import re
from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from pxcache_core.agents.content import unwrap
from pxcache_core.agents.tools import Use
from pxcache_core.prompt.blocks import Block
from pxcache_core.steps.pointers import split
from pxcache_core.steps.words import FILE_NAME
from pxcache_core.store.records import Form

LEAST_CHARS = 150  # less than this may repeat by chance
MOSTLY = 0.8

_SHORTEST_LINE = 8
_LEAST_HIDDEN = 0.2  # of a result that is asked for again
_LARGEST_PART = 0.75  # of the output that it is a part of
_BETWEEN_RECORDS = re.compile(r"\}, ?\{")
_PUNCTUATION = " \t\r[]{},"
_MATCH_PREFIX = re.compile(r"(?:[\w./-]{1,200}?[:-])??\d{1,9}[:\t-]|[\w./-]{1,200}:")  # as grep writes it


def lines_of(output: str) -> Iterator[str]:
    """Yield the lines that are long enough to recognise, without gutters. A JSON record counts as a line."""
    for line in split(output).bare:
        for piece in _BETWEEN_RECORDS.split(line) if "}," in line else (line,):
            if len(piece.strip(_PUNCTUATION)) >= _SHORTEST_LINE:
                yield piece


def key_of(line: str) -> int:
    return hash(line.strip(_PUNCTUATION))


class _Origin(NamedTuple):
    """The result that a line came in, and the step that hid the line. The step is empty for a line in view."""

    step: str
    turn: int
    use: Use
    chars: int


@dataclass
class HiddenLines:
    origins: dict[int, _Origin] = field(default_factory=dict)  # by a line's key
    _edited: int = -1  # the last turn in which a tool changed a file
    _ran: int = -1  # the last turn with a command that may have
    _touched: dict[str, int] = field(default_factory=dict)  # file name -> the last turn in which either named it

    def copy(self) -> "HiddenLines":
        return replace(self, origins=dict(self.origins), _touched=dict(self._touched))

    def add(self, block: Block, use: Use, form: Form, hidden_by: str) -> None:
        """Add a result in its form. `hidden_by` is the step that took all of its text out of view, if one did."""
        if self.origins and not use.harmless:
            self._edited, self._ran = block.turn if use.changes_files else self._edited, block.turn
            named = use.target or (block.call.source if block.call else "")
            self._touched.update(dict.fromkeys(FILE_NAME.findall(named), block.turn))
        if not (hidden_by or form.is_cut or form.reread):
            return
        keys = list(map(key_of, lines_of(unwrap(block.text)[0])))
        origin = _Origin(hidden_by, block.turn, use, len(block.text))
        if form.is_cut:
            self.origins.update(dict.fromkeys(keys, origin._replace(step=form.steps[0])))
            keys = list(map(key_of, lines_of(unwrap(form.text or "")[0])))
        self.origins.update(dict.fromkeys(keys, origin))

    def fetched_again(self, block: Block, use: Use, output: str, in_view: Container[str], *, repeats: bool) -> str:
        """Return the step that hid what this result fetches again; empty if it fetches nothing hidden.

        `in_view` holds lines that the request has as text. `repeats` says that the same call came just before.
        """
        if not self.origins or len(output) < LEAST_CHARS or use.changes_files:
            return ""
        chars = known = 0
        hidden: Counter[tuple[int, str]] = Counter()
        origins: dict[tuple[int, str], _Origin] = {}
        for line in lines_of(output):
            if key_of(line) not in self.origins and line not in in_view and (prefix := _MATCH_PREFIX.match(line)):
                line = line[prefix.end() :]
            origin, is_in_view = self.origins.get(key_of(line)), line in in_view
            chars += len(line)
            known += len(line) * (is_in_view or origin is not None)
            if origin and origin.step and not is_in_view and origin.turn < block.turn:
                hidden[origin.turn, origin.step] += len(line)
                origins[origin.turn, origin.step] = origin
        if known < MOSTLY * chars or hidden.total() < max(_LEAST_HIDDEN * chars, LEAST_CHARS):
            return ""
        origin = origins[hidden.most_common(1)[0][0]]
        return origin.step if repeats or self._seeks_old_text(use, len(block.text), origin) else ""

    def _seeks_old_text(self, use: Use, chars: int, origin: _Origin) -> bool:
        """Return whether a call is after what was hidden, and not after what may have changed since."""
        if use.prints_files and use.paths:
            names = (name for path in use.paths for name in FILE_NAME.findall(path)[-1:])
            return all(self._touched.get(name, -1) <= origin.turn for name in names)
        if use.identity == origin.use.identity:
            return use.harmless and self._ran <= origin.turn
        is_part = chars <= _LARGEST_PART * origin.chars
        if self._edited > origin.turn:
            return is_part and bool(origin.use.target) and "|" in use.target.partition(origin.use.target)[2]
        return is_part or self._ran <= origin.turn
