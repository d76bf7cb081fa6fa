"""Finds the runs of lines that a text shares with earlier ones, and words the pointers that stand for them."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial
from itertools import pairwise
from typing import NamedTuple

from pxcache_core.prompt.blocks import SIGNATURE
from pxcache_core.store.records import Pointer

_GUTTER = re.compile(r"( {0,9}\d{1,9})(\t|→| \| ?|: ?|-)")
_SHORTEST_ANCHOR = 8  # shorter lines are everywhere, and only ever extend a run
_PLACES_KEPT = 6
_LEAST_GAIN = 120  # characters beyond the pointer's own length
_SAME_SOURCE = "that same text"


class Lines(NamedTuple):
    """A text's lines, and the same lines without their line-number gutters."""

    whole: list[str]
    bare: list[str]
    numbers: list[int | None]

    @property
    def key(self) -> int:
        """A hash of the text, apart from the padding of its line numbers."""
        pairs = zip(self.whole, self.numbers, strict=True)
        return hash(
            tuple(self.whole if self.bare is self.whole else (w if n is None else w.lstrip(" ") for w, n in pairs))
        )


@dataclass(frozen=True)
class Source:
    """Text that pointers may name."""

    pointer: Pointer
    what: str  # with `{call}` where the call is to be named
    call: str  # the call's label
    occurrence: int  # among the calls with that label
    bare: list[str]
    numbers: list[int | None]
    is_whole: bool  # no line of it was cut or replaced, so its lines can be counted
    ambiguous: frozenset[tuple[int | None, str]]  # lines that it holds twice, where a pointer could mean either


class Run(NamedTuple):
    start: int
    length: int
    source: Source
    at: int


@dataclass
class LineIndex:
    places: dict[str, tuple[tuple[Source, int], ...]] = field(default_factory=dict)
    wholes: dict[int, Source] = field(default_factory=dict)  # by `Lines.key`
    calls: Counter[str] = field(default_factory=Counter)

    def copy(self) -> "LineIndex":
        return LineIndex(dict(self.places), dict(self.wholes), self.calls.copy())

    def add(self, text: str, pointer: Pointer, what: str, call: str = "", *, is_whole: bool = True) -> None:
        lines, places = split(text), self.places
        ambiguous = _held_twice(lines, is_whole)
        source = Source(pointer, what, call, self.calls[call], lines.bare, lines.numbers, is_whole, ambiguous)
        self.wholes[lines.key] = source
        for at, line in enumerate(lines.bare):
            if len(line) >= _SHORTEST_ANCHOR:
                earlier = places.get(line)
                places[line] = ((source, at), *earlier[: _PLACES_KEPT - 1]) if earlier else ((source, at),)

    def __contains__(self, line: object) -> bool:
        """Return whether the request holds this line as text."""
        return any(not source.pointer.on_pages for source, _ in self.places.get(str(line), ()))

    def name(self, source: Source, asking: str) -> str:
        """Return the words for a source. Calls are counted backwards, which no change to older turns upsets."""
        back = self.calls[source.call] - source.occurrence + (source.call != asking)
        return source.what.replace("{call}", f"the {_ordinal(back)}previous {source.call}" if back else "this call", 1)


@lru_cache(4)  # several steps read the same result, and then it is indexed
def split(text: str) -> Lines:
    whole = text.split("\n")
    gutters = list(map(_GUTTER.match, whole))
    numbered = list(filter(None, gutters))
    if 2 * len(numbered) < len(whole):
        return Lines(whole, whole, [None] * len(whole))
    numbers = [int(gutter[1]) if gutter else None for gutter in gutters]
    # Dates, times and scattered matches start with a number too, but do not count up.
    counting = sum(one is not None and other == one + 1 for one, other in pairwise(numbers))
    if 4 * counting < len(numbered) - 1:
        return Lines(whole, whole, [None] * len(whole))
    # `12: x` is a gutter with a space; in grep's `12:    x` the space is the line's own.
    tight = any(g[2] == "-" or (g[2] == ":" and g.end() < len(g.string)) for g in numbered)
    bare = [line[g.end() - (tight and g[2] == ": ") :] if g else line for line, g in zip(whole, gutters, strict=True)]
    return Lines(whole, bare, numbers)


def _held_twice(lines: Lines, is_whole: bool) -> frozenset[tuple[int | None, str]]:
    """Return the repeated lines among those that a pointer names by their number or their text, not by counting."""
    if is_whole and lines.bare is lines.whole:
        return frozenset()
    pairs = zip(lines.numbers, lines.bare, strict=True)
    counts = Counter(pair for pair in pairs if pair[0] is not None or not is_whole)
    return frozenset(line for line, count in counts.items() if count > 1)


def shorten(
    text: str, index: LineIndex, asking: str, *, on_pages: bool = False
) -> tuple[str, tuple[Pointer, ...]] | None:
    """Return `text`, the result of the call labelled `asking`, with pointers for what `index` holds.

    Drawn copies count only with `on_pages`.
    """

    def may_name(source: Source) -> bool:
        return on_pages or not source.pointer.on_pages

    lines = split(text)
    source = index.wholes.get(lines.key)
    if source and may_name(source) and (source.bare, source.numbers) == (lines.bare, lines.numbers):
        return f"{SIGNATURE}: this result is identical to {index.name(source, asking)}]", (source.pointer,)
    pieces: list[str] = []
    pointers: dict[Pointer, None] = {}
    done, named = 0, None
    for run in _runs(lines, index, may_name):
        if (rest := _after_anchor(run)) is None:
            continue
        note = _note(rest, lines, _SAME_SOURCE if run.source is named else index.name(run.source, asking))
        if sum(map(len, lines.whole[rest.start : rest.start + rest.length])) >= len(note) + _LEAST_GAIN:
            pieces += [*lines.whole[done : rest.start], note]
            pointers[run.source.pointer] = None
            done, named = rest.start + rest.length, run.source
    return ("\n".join([*pieces, *lines.whole[done:]]), tuple(pointers)) if pointers else None


def _after_anchor(run: Run) -> Run | None:
    """Return the run after its first unambiguous line, which stays so that the model can find the place."""
    source = run.source
    for kept, at in enumerate(range(run.at, run.at + run.length - 1), 1):
        if (source.numbers[at], source.bare[at]) not in source.ambiguous:
            return Run(run.start + kept, run.length - kept, source, at + 1)
    return None


def _runs(lines: Lines, index: LineIndex, may_name: Callable[[Source], bool]) -> Iterator[Run]:
    """Yield the longest run from each line on, without overlap."""
    follows = cache(partial(_follows, lines))  # the same for every source
    floor = at = 0
    while at < len(lines.bare):
        start, end, found = at, at, None
        for source, there in index.places.get(lines.bare[at], ()):
            # An agent that asks for line numbers wants the numbers, and should not have to count lines to get them.
            is_numbered_alike = lines.numbers[at] in (None, source.numbers[there])
            if not (is_numbered_alike and may_name(source)):
                continue
            low, high = _grow(lines.bare, follows, at, floor, source, there - at)
            if high - low > end - start:
                start, end, found = low, high, Run(low, high - low, source, low + there - at)
        if found and sum(map(len, lines.whole[start:end])) > 2 * _LEAST_GAIN:
            yield found
            floor = at = end
        else:
            at += 1
            floor = max(floor, at - _SHORTEST_ANCHOR)


def _grow(
    bare: list[str], follows: Callable[[int], bool], at: int, floor: int, source: Source, shift: int
) -> tuple[int, int]:
    """Return the start and end of a run. Both texts must count on within it, so that its numbers say everything."""
    other, numbers = source.bare, source.numbers
    start, end, floor, limit = at, at + 1, max(floor, -shift), min(len(bare), len(other) - shift)
    while start > floor and bare[start - 1] == other[start - 1 + shift]:
        if not (follows(start) and _counts_on(numbers, start + shift)):
            break
        start -= 1
    while end < limit and bare[end] == other[end + shift] and follows(end) and _counts_on(numbers, end + shift):
        end += 1
    return start, end


def _counts_on(numbers: list[int | None], at: int) -> bool:
    previous = numbers[at - 1]
    return numbers[at] == (None if previous is None else previous + 1)


def _follows(lines: Lines, at: int) -> bool:
    """Return whether this line's gutter is the one before it, counted on by one."""
    number = lines.numbers[at]
    if not _counts_on(lines.numbers, at):
        return False
    if number is None:
        return True
    before = lines.whole[at - 1][: len(lines.whole[at - 1]) - len(lines.bare[at - 1])]
    digits, _, separator = before.partition(str(number - 1))
    return lines.whole[at] == f"{number:>{len(digits) + len(str(number - 1))}}{separator}{lines.bare[at]}"


def _note(run: Run, lines: Lines, source: str) -> str:
    own, theirs = lines.numbers[run.start - 1], run.source.numbers[run.at - 1]
    here = f"the next {run.length} lines" if own is None else f"lines {own + 1}-{own + run.length}"
    there = f"lines {run.at + 1}-{run.at + run.length}" if run.source.is_whole else "those that follow the line above"
    if theirs is not None:
        there = f"those numbered {theirs + 1}-{theirs + run.length}"
    return f"{SIGNATURE}: {here} are the same as {there} in {source}]"


def _ordinal(back: int) -> str:
    if back <= 1:
        return ""
    return f"{back}{'th' if 11 <= back % 100 <= 13 else {1: 'st', 2: 'nd', 3: 'rd'}.get(back % 10, 'th')} "
