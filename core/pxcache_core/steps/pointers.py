"""Finds the runs of lines that a text shares with earlier texts, and writes the pointers that stand for them.

The index holds no text. It knows each line by a 64-bit hash, which takes a fraction of the memory.
"""

import re
import sys
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from pxcache_core.cutting.lines import split_at_newlines
from pxcache_core.prompt.blocks import SIGNATURE
from pxcache_core.store.records import Pointer

HASH_BYTES = 48  # that Python takes for the hash of a line

_GUTTER = re.compile(r"( {0,9}\d{1,9})(\t|→| \| ?|: ?|-)")
_SAMPLED_LINES = 2000  # of a longer text, to see whether any of its lines are numbered
_SHORTEST_ANCHOR = 8  # shorter lines are everywhere, and only ever extend a run
_LOOK_BACK = 8  # lines ahead of an anchor that its run may take in
_PLACES_TRIED = 6  # the newest places of a line
_LEAST_GAIN = 120  # characters beyond the pointer's own length
_SAME_SOURCE = "that same text"
_NONE = -1  # in place of a line's number, or of a place in the index
_PLACE_BYTES = 32
_SOURCE_BYTES = 700  # of a source's fields and its label


class SplitText(NamedTuple):
    """A text's lines. Each list has one entry for each line."""

    whole: list[str]
    bare: list[str]  # without the gutter, which is a line number and its separator
    numbers: list[int]
    hashes: list[int]  # of the bare lines

    @property
    def key(self) -> int:
        """A hash of the whole text, apart from the padding of its line numbers."""
        if self.bare is self.whole:
            return hash(tuple(self.whole))
        pairs = zip(self.whole, self.numbers, strict=True)
        return hash(tuple([line if number == _NONE else line.lstrip(" ") for line, number in pairs]))


@lru_cache(4)  # several steps read the same result, and then it is indexed
def split(text: str) -> SplitText:
    """Split a text into lines, and take off their gutters if most of them are numbered."""
    whole = split_at_newlines(text)
    numbered = _without_gutters(whole) if _may_be_numbered(whole) else None
    bare, numbers = numbered or (whole, [_NONE] * len(whole))
    return SplitText(whole, bare, numbers, list(map(hash, bare)))


def _may_be_numbered(whole: list[str]) -> bool:
    """Return false for a very long text if, in an even sample, no line's number is one more than the last line's."""
    if len(whole) <= _SAMPLED_LINES:
        return True
    for at in range(1, len(whole), len(whole) // _SAMPLED_LINES):
        before = _GUTTER.match(whole[at - 1])
        gutter = _GUTTER.match(whole[at])
        if before and gutter and int(gutter[1]) == int(before[1]) + 1:
            return True
    return False


def _without_gutters(whole: list[str]) -> tuple[list[str], list[int]] | None:
    """Return the bare lines and their numbers, or None unless most lines have numbers that count up."""
    gutters = list(map(_GUTTER.match, whole))
    found = list(filter(None, gutters))
    if 2 * len(found) < len(whole):
        return None
    numbers = [int(gutter[1]) if gutter else _NONE for gutter in gutters]
    counting = sum([one != _NONE and other == one + 1 for one, other in pairwise(numbers)])
    if 4 * counting < len(found) - 1:  # dates, times and scattered matches start with a number too
        return None
    ends = [gutter.end() if gutter else 0 for gutter in gutters]
    # `12: x` is a gutter with a space. In grep's `12:    x`, the space belongs to the line.
    separators = {gutter[2] for gutter in found}
    if ": " in separators and any(map(_is_from_grep, found)):
        for at, gutter in enumerate(gutters):
            if gutter and gutter[2] == ": ":
                ends[at] -= 1
    return [line[end:] for line, end in zip(whole, ends, strict=True)], numbers


def _is_from_grep(gutter: re.Match[str]) -> bool:
    return gutter[2] == "-" or (gutter[2] == ":" and gutter.end() < len(gutter.string))


class Origin(NamedTuple):
    """Where an indexed text stands in the conversation, and the words that name it."""

    pointer: Pointer
    what: str  # with `{call}` where the call is to be named
    call: str  # the call's label
    occurrence: int  # among the calls with that label


@dataclass(frozen=True, eq=False, slots=True)
class _Source:
    """A text that pointers may name."""

    origin: Origin
    hashes: Sequence[int]
    numbers: Sequence[int]
    is_whole: bool  # no line of it was cut or replaced, so its lines can be counted


@dataclass
class LineIndex:
    """The lines of all texts that pointers may name. A *place* numbers a line among those of all the texts."""

    calls: Counter[str] = field(default_factory=Counter)  # how many calls have each label
    _sources: list[_Source] = field(default_factory=list)
    _starts: list[int] = field(default_factory=list)  # the place of each source's first line
    _wholes: dict[int, _Source] = field(default_factory=dict)  # by `SplitText.key`
    _newest: dict[int, int] = field(default_factory=dict)  # the last place of a line, by its hash
    _earlier: "array[int]" = field(default_factory=lambda: array("i"))  # for each place, the same line's place before

    @property
    def size(self) -> int:
        """Its bytes in memory."""
        lines = len(self._earlier) * (4 + 4 + 8)  # an earlier place, a number and a hash
        distinct = sys.getsizeof(self._newest) + len(self._newest) * (HASH_BYTES + _PLACE_BYTES)
        return lines + distinct + len(self._sources) * _SOURCE_BYTES + sys.getsizeof(self.calls)

    def copy(self) -> "LineIndex":
        return LineIndex(
            self.calls.copy(),
            self._sources.copy(),
            self._starts.copy(),
            self._wholes.copy(),
            self._newest.copy(),
            self._earlier[:],
        )

    def add(self, text: str, origin: Origin, *, is_whole: bool = True) -> None:
        lines = split(text)
        source = _Source(origin, array("q", lines.hashes), array("i", lines.numbers), is_whole)
        start = len(self._earlier)
        self._sources.append(source)
        self._starts.append(start)
        self._wholes[lines.key] = source
        self._earlier.extend([_NONE] * len(lines.bare))
        for place, (line, key) in enumerate(zip(lines.bare, lines.hashes, strict=True), start):
            if len(line) >= _SHORTEST_ANCHOR:
                self._earlier[place] = self._newest.get(key, _NONE)
                self._newest[key] = place

    def __contains__(self, line: object) -> bool:
        """Return whether the request holds this line as text, and not only on pages."""
        key = hash(line)
        return key in self._newest and any(not source.origin.pointer.on_pages for source, _ in self._copies(key))

    def shorten(self, text: str, asking: str, *, on_pages: bool = False) -> tuple[str, tuple[Pointer, ...]] | None:
        """Return `text` with pointers for the lines that the index holds, and those pointers; None if there are none.

        `asking` is the label of the call whose result `text` is. Copies that are drawn count only with `on_pages`.
        """
        lines = split(text)
        whole = self._identical(lines)
        if whole and (on_pages or not whole.pointer.on_pages):
            return f"{SIGNATURE}: this result is identical to {self._name(whole, asking)}]", (whole.pointer,)
        matcher = _Matcher(lines)
        pieces: list[str] = []
        pointers: dict[Pointer, None] = {}
        done = 0
        last_named = None
        for run in self._runs(matcher, on_pages):
            rest = matcher.after_anchor(run)
            if rest is None:
                continue
            name = _SAME_SOURCE if run.source is last_named else self._name(run.source.origin, asking)
            note = _note(rest, lines, name)
            if matcher.chars(rest) >= len(note) + _LEAST_GAIN:
                pieces += [*lines.whole[done : rest.start], note]
                pointers[run.source.origin.pointer] = None
                done = rest.start + rest.length
                last_named = run.source
        if not pointers:
            return None
        return "\n".join([*pieces, *lines.whole[done:]]), tuple(pointers)

    def _identical(self, lines: SplitText) -> Origin | None:
        source = self._wholes.get(lines.key)
        if source and list(source.hashes) == lines.hashes and list(source.numbers) == lines.numbers:
            return source.origin
        return None

    def _copies(self, key: int) -> Iterator[tuple[_Source, int]]:
        """Yield the newest copies of the line with this hash, each as a source and the index of the line in it."""
        place = self._newest[key]
        for _ in range(_PLACES_TRIED):
            at = bisect_right(self._starts, place) - 1
            yield self._sources[at], place - self._starts[at]
            place = self._earlier[place]
            if place == _NONE:
                return

    def _runs(self, matcher: "_Matcher", on_pages: bool) -> Iterator["_SharedRun"]:
        """Yield the longest run around each line that the index holds, without overlap."""
        lines = matcher.lines
        done = 0
        for at in [at for at, key in enumerate(lines.hashes) if key in self._newest]:
            if at < done:
                continue
            best = None
            for source, there in self._copies(lines.hashes[at]):
                # An agent that asks for line numbers wants the numbers, and should not have to count lines to get them.
                is_numbered_alike = lines.numbers[at] in (_NONE, source.numbers[there])
                if is_numbered_alike and (on_pages or not source.origin.pointer.on_pages):
                    run = matcher.grow(at, max(done, at - _LOOK_BACK), source, there)
                    if best is None or run.length > best.length:
                        best = run
            if best and matcher.chars(best) > 2 * _LEAST_GAIN:
                yield best
                done = best.start + best.length

    def _name(self, origin: Origin, asking: str) -> str:
        """Return the words for a source. Calls are counted backwards, which no change to older turns upsets."""
        back = self.calls[origin.call] - origin.occurrence
        if origin.call != asking:
            back += 1
        call = f"the {_ordinal(back)}previous {origin.call}" if back else "this call"
        return origin.what.replace("{call}", call, 1)


class _SharedRun(NamedTuple):
    """Lines of a new text, from the index `start`, that a source has from the index `at`."""

    start: int
    length: int
    source: _Source
    at: int


class _Matcher:
    """Compares one new text with sources."""

    def __init__(self, lines: SplitText) -> None:
        self.lines = lines
        self._counts: dict[_Source, Counter[tuple[int, int]]] = {}  # of each line's number and hash

    def chars(self, run: _SharedRun) -> int:
        return sum(map(len, self.lines.whole[run.start : run.start + run.length]))

    def grow(self, at: int, floor: int, source: _Source, there: int) -> _SharedRun:
        """Return the longest run that pairs line `at` with the source's line `there`, and starts at `floor` or later.

        The numbers of both texts must count on within a run, so that a note's range of numbers says everything.
        """
        own = self.lines.hashes
        other = source.hashes
        shift = there - at
        start = at
        floor = max(floor, -shift)
        while start > floor and own[start - 1] == other[start - 1 + shift]:
            if not (self._follows(start) and _counts_on(source.numbers, start + shift)):
                break
            start -= 1
        end = at + 1
        limit = min(len(own), len(other) - shift)
        while end < limit and own[end] == other[end + shift]:
            if not (self._follows(end) and _counts_on(source.numbers, end + shift)):
                break
            end += 1
        return _SharedRun(start, end - start, source, start + shift)

    def after_anchor(self, run: _SharedRun) -> _SharedRun | None:
        """Return the run after its first unambiguous line, which stays so that the model can find the place."""
        for kept in range(1, run.length):
            if not self._is_ambiguous(run.source, run.at + kept - 1):
                return _SharedRun(run.start + kept, run.length - kept, run.source, run.at + kept)
        return None

    def _is_ambiguous(self, source: _Source, at: int) -> bool:
        """Return whether a note would name this line by its number or its text, and the source has two such lines."""
        if source.is_whole and source.numbers[at] == _NONE:
            return False  # a note names it by counting
        if source not in self._counts:
            self._counts[source] = Counter(zip(source.numbers, source.hashes, strict=True))
        return self._counts[source][source.numbers[at], source.hashes[at]] > 1

    def _follows(self, at: int) -> bool:
        """Return whether this line's gutter is the one before it, counted on by one."""
        whole, bare, numbers, _ = self.lines
        number = numbers[at]
        if number == _NONE:
            return numbers[at - 1] == _NONE
        if not _counts_on(numbers, at):
            return False
        gutter_before = whole[at - 1].removesuffix(bare[at - 1])
        padding, digits, separator = gutter_before.partition(str(number - 1))
        if not digits:
            return False
        return whole[at] == str(number).rjust(len(padding) + len(digits)) + separator + bare[at]


def _counts_on(numbers: Sequence[int], at: int) -> bool:
    """Return whether this line's number is one more than that of the line before, or neither has a number."""
    previous = numbers[at - 1]
    if previous == _NONE:
        return numbers[at] == _NONE
    return numbers[at] == previous + 1


def _note(run: _SharedRun, lines: SplitText, source_name: str) -> str:
    own = lines.numbers[run.start - 1]
    here = f"the next {run.length} lines"
    if own != _NONE:
        here = f"lines {own + 1}-{own + run.length}"
    theirs = run.source.numbers[run.at - 1]
    if theirs != _NONE:
        there = f"those numbered {theirs + 1}-{theirs + run.length}"
    elif run.source.is_whole:
        there = f"lines {run.at + 1}-{run.at + run.length}"
    else:
        there = "those that follow the line above"
    return f"{SIGNATURE}: {here} are the same as {there} in {source_name}]"


def _ordinal(back: int) -> str:
    """Return "2nd ", "3rd " and so on, or nothing for the first."""
    if back <= 1:
        return ""
    if 11 <= back % 100 <= 13:
        return f"{back}th "
    suffix = {1: "st", 2: "nd", 3: "rd"}.get(back % 10, "th")
    return f"{back}{suffix} "
