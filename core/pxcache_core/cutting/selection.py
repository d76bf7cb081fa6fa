"""Chooses which lines of a text, or which records of a list, fit in a budget."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from pxcache_core.cutting import notes
from pxcache_core.cutting.headings import Headings
from pxcache_core.cutting.neighbours import Neighbours
from pxcache_core.cutting.notes import NOTE_CHARS
from pxcache_core.cutting.ranking import MANY, rank, short_runs
from pxcache_core.cutting.templates import Likeness, compare
from pxcache_core.typeset.cells import without_colours

_FILE_AT_END = re.compile(r"(?<![\w.-])[\w.-]++/[\w-]++\.\w++$")
_EDGE_LINES = 3
_NEAR_CHARS = 250  # what every kept line gets of its neighbours before any gets more


@dataclass(frozen=True)
class Budget:
    """Sizes in characters: the most to keep, and the shares of the two ends where nothing stands out."""

    total: int
    head: int
    tail: int
    known: Container[str] = ()  # the conversation's paths, each as its folder and name: their lines are wanted
    hits: Sequence[int] = ()  # the indexes of the lines that a search looked for, the most wanted first


class Selection:
    """The items to keep. One that is longer than `longest` may be kept in part; `room` says how much of each.

    A search's hits come first, then failures with their neighbours, then lines that stand out. The rest of the head's
    and the tail's shares goes to rare lines and to examples of routine ones, from the ends inwards. A line is never
    kept without its headings.
    """

    def __init__(self, items: Sequence[str], budget: Budget, longest: int) -> None:
        lines = [without_colours(item).rstrip() for item in items]
        self.room: dict[int, int] = {}
        self._sizes = [len(item) + 1 for item in items]
        self._longest = longest
        self._spent = NOTE_CHARS
        self._likenesses = compare(lines)
        self._neighbours = Neighbours(lines, short_runs(self._likenesses))
        self._headings = Headings(lines)
        ranking = rank(lines, self._likenesses)
        self._failures = set(ranking.failures)
        ends = budget.head + budget.tail
        wanted, varied = self._wanted()

        for at in budget.hits:
            self._keep(at, max(budget.total, self._sizes[at] + 2 * NOTE_CHARS), self._sizes[at])
        reserved = min(sum(self._sizes[at] for at in wanted), ends * 3 // 4)
        self._keep_ranked(ranking.failures, budget.total - max(reserved, ends // 4))
        failures = self._spent
        self._keep_ranked(ranking.unusual, failures + min(ends // 4, (budget.total - failures) // 4))
        self._keep_while(_naming_files(lines, budget.known), self._spent + ends // 8)
        limit = min(max(ends, failures + ends // 2), budget.total) - ends // notes.NAMES_SHARE
        self._keep_ends(wanted, budget, limit)
        self._keep_ends(varied, budget, limit - ends // 2)
        self._keep_headings()
        self._close_small_gaps()
        self._names = self._missing_names(lines, ends // notes.NAMES_SHARE)

    def parts(self) -> Iterator[int | range]:
        """Yield in order the index of each kept item and the range of each gap."""
        for is_kept, run in groupby(range(len(self._sizes)), key=self.room.__contains__):
            places = list(run)
            yield from places if is_kept else [range(places[0], places[-1] + 1)]

    def held(self, gap: range) -> str:
        """Return what the items of a gap were like."""
        names = [name for at in gap for name in self._names.get(at, ())]
        return notes.held(self._likenesses[gap.start : gap.stop], len(self._failures.intersection(gap)), names)

    def _missing_names(self, lines: Sequence[str], room: int) -> dict[int, list[str]]:
        """Return the names that only the rare lines in the gaps hold, by the index of the first such line."""
        hidden = [at for at in range(len(lines)) if at not in self.room and not self._likenesses[at].is_routine]
        found = notes.missing_names([lines[at] for at in hidden], [lines[at] for at in self.room], room)
        return {hidden[place]: names for place, names in found.items()}

    def _wanted(self) -> tuple[list[int], list[int]]:
        """Return the edges, examples and rare lines; and the lines that differ from the others in more than numbers.

        The second list is for listings, in which the part that varies is what the agent asked for.
        """
        likenesses, count = self._likenesses, len(self._sizes)
        wordings, examples = Counter(likeness.wording for likeness in likenesses), set(_examples(likenesses))

        def is_wanted(at: int, likeness: Likeness) -> bool:
            if at in examples or min(at, count - 1 - at) < _EDGE_LINES:
                return True
            return not likeness.is_routine or (wordings[likeness.wording] == 1 and likeness.peers <= MANY)

        wanted = [at for at, likeness in enumerate(likenesses) if is_wanted(at, likeness)]
        return wanted, [at for at, likeness in enumerate(likenesses) if wordings[likeness.wording] == 1]

    def _keep_ranked(self, ranked: Sequence[int], limit: int) -> None:
        """Keeps lines with their nearest neighbours in most of the room, and then with all that belongs to them."""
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
        """Keeps the first and the last of `places`, dividing the room as the budget does."""
        tail = (limit - self._spent) * budget.tail // max(budget.head + budget.tail, 1)
        self._keep_inwards(places[::-1], self._spent + tail, budget.tail)
        self._keep_inwards(places, limit, budget.head)

    def _keep_inwards(self, places: Sequence[int], limit: int, share: int) -> None:
        """Keeps whole items while they fit, and part of one that is longer than its end's whole `share`."""
        previous = None
        for at in places:
            if previous is not None:
                between = range(previous, at, 1 if at > previous else -1)[1:]
                if sum(self._sizes[other] for other in between) <= 2 * NOTE_CHARS:
                    self._keep_while(between, limit)
            if not self._keep(at, limit, self._sizes[at]):
                left = limit - self._spent - NOTE_CHARS
                if self._sizes[at] > min(share, self._longest) and left > NOTE_CHARS:
                    self._keep(at, limit, self.room.get(at, 0) + left)
                return
            previous = at

    def _keep(self, at: int, limit: int, room: int | None = None) -> bool:
        """Keeps an item, or more of it, unless all that is kept would then exceed `limit` with its notes."""
        room = min(self._sizes[at], room or self._longest)
        cost = room - self.room.get(at, 0)
        if cost <= 0:
            return True
        if at not in self.room:
            gaps = sum(0 <= other < len(self._sizes) and other not in self.room for other in (at - 1, at + 1))
            cost += (gaps - 1) * NOTE_CHARS
        if self._spent + cost > limit:
            return False
        self.room[at], self._spent = room, self._spent + cost
        return True

    def _keep_headings(self) -> None:
        for heading in {heading for at in self.room for heading in self._headings.of(at)}:
            self.room[heading] = self._sizes[heading]

    def _close_small_gaps(self) -> None:
        for gap in list(self.parts()):
            if isinstance(gap, range) and sum(self._sizes[gap.start : gap.stop]) <= NOTE_CHARS:
                self.room.update((at, self._sizes[at]) for at in gap)


def _naming_files(lines: Sequence[str], known: Container[str]) -> Iterator[int]:
    """Yield the lines of a listing whose files the conversation has named, as in the user's stack trace."""
    files = (_FILE_AT_END.search(line) for line in lines)
    return (at for at, file in enumerate(files) if file and file[0] in known)


def _examples(likenesses: Sequence[Likeness]) -> Iterator[int]:
    """Yield each routine line that is the first to have one of the common words."""
    seen: set[str] = set()
    for at, likeness in enumerate(likenesses):
        if likeness.is_routine and not seen.issuperset(words := likeness.template.split()):
            seen.update(words)
            yield at
