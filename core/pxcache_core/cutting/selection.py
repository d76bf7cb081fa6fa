"""Chooses which lines of a text, or which records of a list, fit in a budget."""

import re
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress

from pxcache_core.cutting import notes
from pxcache_core.cutting.headings import Headings
from pxcache_core.cutting.lines import LogLines, edit_lines
from pxcache_core.cutting.notes import NOTE_CHARS
from pxcache_core.cutting.ranking import MANY, Ranking, short_runs
from pxcache_core.cutting.templates import Similarity, compare
from pxcache_core.rendering.cells import without_colours

_FILE_BACKWARDS = re.compile(r"\w++\.[\w-]++/[\w.-]++")  # `folder/name.ext` at the end of a line, read from that end
_MARGIN = re.compile(r"[\s>]*+\d*+ ?[|│] ?|[>E]\s\s++|\s*+")  # spaces, a gutter (`12 |`) or a mark (`>`, `E`)
_EDGE_LINES = 3
_NEAR_CHARS = 250  # what every kept line gets of its neighbours before any gets more
_REACH = 40  # lines in each direction that may be neighbours
_SMALL_BLOCK = 12  # lines


@dataclass(frozen=True)
class Budget:
    """Sizes in characters: the most to keep, and the shares of the two ends where nothing stands out."""

    total: int
    head: int
    tail: int
    known: Container[str] = ()  # the conversation's paths, each as its folder and name: their lines are wanted
    hits: Sequence[int] = ()  # the indexes of the lines that a search looked for, the most wanted first


class ItemSelection:
    """The items to keep. An item that is longer than `longest` may be kept in part; `room` says how much of each.

    A search's hits come first, then failures with their neighbours, then lines that stand out. The rest of the head's
    and the tail's shares goes to rare lines and to examples of routine ones, from the ends inwards. A line is never
    kept without its headings.
    """

    def __init__(self, items: list[str], budget: Budget, longest: int) -> None:
        self.room: dict[int, int] = {}
        self._lines = list(map(str.rstrip, edit_lines(items, without_colours)))
        self._sizes = [len(item) + 1 for item in items]
        self._longest = longest
        self._spent = NOTE_CHARS
        self._similarity = compare(self._lines)
        self._neighbours = _Neighbours(self._lines, short_runs(self._similarity))
        ranking = Ranking(self._lines, self._similarity)
        failures = ranking.failures()
        self._failures = set(failures)
        self._fill(budget, failures, ranking.unusual())
        self._keep_headings()
        self._close_small_gaps()
        self._names = self._missing_names((budget.head + budget.tail) // notes.NAMES_SHARE)

    def parts(self) -> Iterator[int | range]:
        """Yield in order the index of each kept item and the range of each gap."""
        done = 0
        for at in sorted(self.room):
            if at > done:
                yield range(done, at)
            yield at
            done = at + 1
        if done < len(self._sizes):
            yield range(done, len(self._sizes))

    def describe(self, gap: range) -> str:
        """Return what the items of a gap were like."""
        part = slice(gap.start, gap.stop)
        templates = compress(self._similarity.templates[part], self._similarity.is_routine[part])
        names = [name for at, names in self._names.items() if at in gap for name in names]
        return notes.describe_gap(len(gap), templates, len(self._failures.intersection(gap)), names)

    def _fill(self, budget: Budget, failures: list[int], unusual: list[int]) -> None:
        ends = budget.head + budget.tail
        for at in budget.hits:
            self._keep(at, max(budget.total, self._sizes[at] + 2 * NOTE_CHARS), self._sizes[at])
        wanted = _wanted(self._similarity)
        reserved = min(sum(map(self._sizes.__getitem__, wanted)), ends * 3 // 4)
        self._keep_ranked(failures, budget.total - max(reserved, ends // 4))
        after_failures = self._spent
        self._keep_ranked(unusual, after_failures + min(ends // 4, (budget.total - after_failures) // 4))
        self._keep_while(_naming_files(self._lines, budget.known), self._spent + ends // 8)
        limit = min(max(ends, after_failures + ends // 2), budget.total) - ends // notes.NAMES_SHARE
        self._keep_ends(wanted, budget, limit)
        # In a listing, the lines that differ in more than their numbers are what the agent asked for.
        varied = [at for at, repeats in enumerate(self._similarity.repeats) if repeats == 1]
        self._keep_ends(varied, budget, limit - ends // 2)

    def _keep_ranked(self, ranked: Sequence[int], limit: int) -> None:
        """Keep lines with their nearest neighbours in most of the room, and then with all that belongs to them."""
        first_limit = limit - (limit - self._spent) // 3
        for at in ranked:
            if self._keep(at, first_limit):
                self._keep_while(self._neighbours.of(at), min(first_limit, self._spent + _NEAR_CHARS))
        for at in ranked:
            if self._keep(at, limit):
                self._keep_while(self._neighbours.of(at), limit)

    def _keep_while(self, places: Iterable[int], limit: int) -> None:
        for at in places:
            if not self._keep(at, limit):
                return

    def _keep_ends(self, places: Sequence[int], budget: Budget, limit: int) -> None:
        """Keep the first and the last of `places`, dividing the room as the budget does."""
        tail = (limit - self._spent) * budget.tail // max(budget.head + budget.tail, 1)
        self._keep_inwards(places[::-1], self._spent + tail, budget.tail)
        self._keep_inwards(places, limit, budget.head)

    def _keep_inwards(self, places: Sequence[int], limit: int, share: int) -> None:
        """Keep whole items while they fit, and part of one that is longer than its end's whole `share`."""
        previous = None
        for at in places:
            if previous is not None:
                self._keep_short_stretch(previous, at, limit)
            if not self._keep(at, limit, self._sizes[at]):
                left = limit - self._spent - NOTE_CHARS
                if self._sizes[at] > min(share, self._longest) and left > NOTE_CHARS:
                    self._keep(at, limit, self.room.get(at, 0) + left)
                return
            previous = at

    def _keep_short_stretch(self, start: int, end: int, limit: int) -> None:
        """Keep the items between two others, from `start` on, if a note in their place would save little."""
        step = 1 if end > start else -1
        if sum(self._sizes[start + step : end : step]) <= 2 * NOTE_CHARS:
            self._keep_while(range(start + step, end, step), limit)

    def _keep(self, at: int, limit: int, room: int | None = None) -> bool:
        """Keep an item, or more of it, unless all that is kept would then exceed `limit` with its notes."""
        room = min(self._sizes[at], room or self._longest)
        cost = room - self.room.get(at, 0)
        if cost <= 0:
            return True
        if at not in self.room:
            cost -= NOTE_CHARS  # the gap that held the item gives way to one on either side
            if at > 0 and at - 1 not in self.room:
                cost += NOTE_CHARS
            if at + 1 < len(self._sizes) and at + 1 not in self.room:
                cost += NOTE_CHARS
        if self._spent + cost > limit:
            return False
        self.room[at] = room
        self._spent += cost
        return True

    def _keep_headings(self) -> None:
        headings = Headings(LogLines.of(self._lines))
        for at in sorted(self.room):
            for heading in headings.of(at):
                self.room[heading] = self._sizes[heading]

    def _close_small_gaps(self) -> None:
        for gap in list(self.parts()):
            if isinstance(gap, range) and sum(self._sizes[gap.start : gap.stop]) <= NOTE_CHARS:
                self.room.update((at, self._sizes[at]) for at in gap)

    def _missing_names(self, room: int) -> dict[int, list[str]]:
        """Return the names that only the rare lines in the gaps hold, by the index of the first such line."""
        is_routine = self._similarity.is_routine
        hidden = [at for at, routine in enumerate(is_routine) if not routine and at not in self.room]
        found = notes.missing_names([self._lines[at] for at in hidden], [self._lines[at] for at in self.room], room)
        return {hidden[place]: names for place, names in found.items()}


class _Neighbours:
    """Finds the lines that belong with a line: a traceback's frames, an assertion, a compiler's source excerpt."""

    def __init__(self, lines: Sequence[str], in_short_runs: Container[int]) -> None:
        self._lines = lines
        self._in_short_runs = in_short_runs

    def of(self, at: int) -> list[int]:
        """Return the lines that belong with line `at`, nearest first."""
        above = range(at - 1, max(at - 1 - _REACH, -1), -1)
        below = range(at + 1, min(at + 1 + _REACH, len(self._lines)))
        return sorted([*self._along(at, above), *self._along(at, below)], key=lambda other: abs(other - at))

    def _along(self, at: int, side: range) -> range:
        """Return the lines on one side that are indented further, or are part of the same message, and one more."""
        indent = _indent(self._lines[at])
        length = self._block_length(side, indent + 1)
        if indent:
            siblings = self._block_length(side, indent)  # such as the other fields of a record
            if siblings <= _SMALL_BLOCK:
                length = max(length, siblings)
        return side[: length + 1]

    def _block_length(self, side: range, least_indent: int) -> int:
        for length, at in enumerate(side):
            line = self._lines[at]
            if line and at not in self._in_short_runs and _indent(line) < least_indent:
                return length
        return len(side)


def _indent(line: str) -> int:
    margin = _MARGIN.match(line)
    return len(margin[0].expandtabs()) if margin else 0


def _wanted(similarity: Similarity) -> list[int]:
    """Return the lines at the edges, the rare lines, the examples of routine ones, and the entries of short lists."""
    count = len(similarity.firsts)
    wanted = {*range(count)[:_EDGE_LINES], *range(count)[-_EDGE_LINES:], *_examples(similarity)}
    facts = zip(range(count), similarity.is_routine, similarity.repeats, similarity.peers, strict=True)
    wanted.update(
        [at for at, is_routine, repeats, peers in facts if not is_routine or (peers <= MANY and repeats == 1)]
    )
    return sorted(wanted)


def _examples(similarity: Similarity) -> Iterator[int]:
    """Yield each routine line that is the first to have one of the common words."""
    templates: set[str] = set()
    words: set[str] = set()
    for at, template in compress(enumerate(similarity.templates), similarity.is_routine):
        if template not in templates:
            templates.add(template)
            if not words.issuperset(template.split()):
                words.update(template.split())
                yield at


def _naming_files(lines: Sequence[str], known: Container[str]) -> Iterator[int]:
    """Yield the lines of a listing whose files the conversation has named, as in the user's stack trace."""
    backwards = "\n".join(lines)[::-1].split("\n")
    for at, file in enumerate(map(_FILE_BACKWARDS.match, reversed(backwards))):
        if file and file[0][::-1] in known:
            yield at
