"""Keeps the lines that cuts, stubs and pages took out of view, and tells whether a new result fetches them again."""

import re
import sys
from array import array
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from itertools import repeat
from typing import NamedTuple

from pxcache_core.agents.content import unwrap
from pxcache_core.agents.tools import Use
from pxcache_core.prompt.blocks import Block
from pxcache_core.prompt.lru import Lru
from pxcache_core.steps.pointers import HASH_BYTES, split
from pxcache_core.steps.words import NAME_BYTES, file_name_parts
from pxcache_core.store.records import Form

LEAST_CHARS = 150  # less than this may repeat by chance
MOSTLY = 0.8  # the share of a result that must be known lines, for it to count as a repeat

_SHORTEST_LINE = 8
_LEAST_HIDDEN = 0.2  # of a result that is asked for again
_LARGEST_PART = 0.75  # of the output that it is a part of
_BETWEEN_RECORDS = re.compile(r"\}, ?\{")
_PUNCTUATION = " \t\r[]{},"
_MATCH_PREFIX = re.compile(r"(?:[\w./-]{1,200}?[:-])??\d{1,9}[:\t-]|[\w./-]{1,200}:")  # as grep writes it
_ENTRY_BYTES = 200  # that a cache takes for the smallest entry
_recent_keys: Lru[int, Sequence[int]] = Lru(2 * 2**20)  # by the hash of a result's text


def lines_of(output: str) -> list[str]:
    """Return the lines that are long enough to recognise, without gutters. A JSON record counts as a line."""
    return [line for line in _pieces(output) if len(line.strip(_PUNCTUATION)) >= _SHORTEST_LINE]


def _key_of(line: str) -> int:
    return hash(line.strip(_PUNCTUATION))


def keys_of(result: str) -> Sequence[int]:
    """Return the key of each line that `lines_of` gives for a result's output.

    Recent answers are remembered, since each epoch indexes all the hidden results again.
    """
    keys = _recent_keys.get(hash(result))
    if keys is None:
        stripped = [line.strip(_PUNCTUATION) for line in _pieces(unwrap(result)[0])]
        keys = array("q", [hash(line) for line in stripped if len(line) >= _SHORTEST_LINE])
        _recent_keys.put(hash(result), keys, sys.getsizeof(keys) + _ENTRY_BYTES)
    return keys


def _pieces(output: str) -> list[str]:
    lines = split(output).bare
    if "}" not in output:
        return lines
    return _BETWEEN_RECORDS.sub("\n", "\n".join(lines)).split("\n")


class _HiddenResult(NamedTuple):
    """The result that a line came in, and the step that hid the line. The step is empty for a line in view."""

    step: str
    turn: int
    use: Use
    chars: int


@dataclass
class HiddenLines:
    _results: dict[int, _HiddenResult] = field(default_factory=dict)  # by a line's key
    _last_edit: int = -1  # the last turn in which a tool changed a file
    _last_command: int = -1  # the last turn with any call that may have changed something
    _touched: dict[str, int] = field(default_factory=dict)  # by file name, the last turn in which such a call named it

    @property
    def size(self) -> int:
        """Its bytes in memory."""
        lines = sys.getsizeof(self._results) + len(self._results) * HASH_BYTES
        return lines + sys.getsizeof(self._touched) + len(self._touched) * NAME_BYTES

    def copy(self) -> "HiddenLines":
        return replace(self, _results=dict(self._results), _touched=dict(self._touched))

    def add(self, block: Block, use: Use, form: Form, hidden_by: str) -> None:
        """Add a result in its form. `hidden_by` is the step that took all of its text out of view, if one did."""
        if self._results and not use.harmless:
            self._add_side_effects(block, use)
        if not (hidden_by or form.is_cut or form.reread):
            return
        keys = keys_of(block.text)
        result = _HiddenResult(hidden_by, block.turn, use, len(block.text))
        if form.is_cut:
            self._results.update(zip(keys, repeat(result._replace(step=form.steps[0]))))
            keys = keys_of(form.text or "")
        self._results.update(zip(keys, repeat(result)))

    def _add_side_effects(self, block: Block, use: Use) -> None:
        self._last_command = block.turn
        if use.changes_files:
            self._last_edit = block.turn
        named = use.target
        if not named and block.call:
            named = block.call.source
        self._touched.update(dict.fromkeys(file_name_parts(named), block.turn))

    def fetched_again(self, block: Block, use: Use, output: str, in_view: Container[str], *, repeats: bool) -> str:
        """Return the step that hid what this result fetches again; empty if it fetches nothing hidden.

        `in_view` holds the lines that the request has as text. `repeats` says that the same call came just before.
        """
        if not self._results:
            return ""
        result = self._main_source(lines_of(output), block.turn, in_view)
        if result and (repeats or self._seeks_old_text(use, len(block.text), result)):
            return result.step
        return ""

    def _main_source(self, lines: list[str], turn: int, in_view: Container[str]) -> _HiddenResult | None:
        """Return the hidden result that most of the lines are from, if they are mostly known and enough are hidden."""
        most_unknown = (1 - MOSTLY) * sum(map(len, lines)) + 1
        chars = 0
        unknown = 0
        hidden: Counter[tuple[int, str]] = Counter()  # characters, by turn and step
        results: dict[tuple[int, str], _HiddenResult] = {}
        for line in lines:
            result = self._results.get(_key_of(line))
            is_in_view = line in in_view
            prefix = None if result or is_in_view else _MATCH_PREFIX.match(line)
            if prefix:
                line = line[prefix.end() :]
                result = self._results.get(_key_of(line))
                is_in_view = line in in_view
            chars += len(line)
            if is_in_view:
                continue
            if result is None:
                unknown += len(line)
                if unknown > most_unknown:
                    return None
            elif result.step and result.turn < turn:
                hidden[result.turn, result.step] += len(line)
                results[result.turn, result.step] = result
        if chars - unknown < MOSTLY * chars or hidden.total() < max(_LEAST_HIDDEN * chars, LEAST_CHARS):
            return None
        return results[max(hidden, key=hidden.__getitem__)]

    def _seeks_old_text(self, use: Use, chars: int, old: _HiddenResult) -> bool:
        """Return whether a call is after what was hidden, and not after what may have changed since."""
        if use.prints_files and use.paths:
            names = (name for path in use.paths for name in file_name_parts(path)[-1:])
            return all(self._touched.get(name, -1) <= old.turn for name in names)
        if use.identity == old.use.identity:
            return use.harmless and self._last_command <= old.turn
        is_part = chars <= _LARGEST_PART * old.chars
        if self._last_edit > old.turn:
            pipes_old_command = bool(old.use.target) and "|" in use.target.partition(old.use.target)[2]
            return is_part and pipes_old_command
        return is_part or self._last_command <= old.turn
