"""Finds the lines of a text that are routine, by comparing each with the others. It knows no language."""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple

_VARIES = "*"
_NUMBER = re.compile(r"\b[0-9a-f]{7,}\b|\d+(?:[.:,-]\d+)*+")
_BAR = re.compile(r"([^\w\s])\1{3,}+")  # a rule or a progress bar, whose length means nothing
_WORD = re.compile(r'[^\s,"=]+=?|=+')
_LETTER = re.compile(r"[^\W\d]|^[^\x00-\x7f]+$")  # or a sign on its own, such as a tick
_CODE = re.compile(r"(?<![\w.-])(?<!\d:)\d{1,4}(?![\w.:%/-])")  # a small whole number, such as a status
_RARE_SHARE = 50  # what occurs in one line of this many, or less often, is rare
_ALWAYS_RARE = 3  # occurrences
_MARKER_SHARE = 8
_MARKER_PLACES = (0, 1, 2, -3, -2, -1)


class Likeness(NamedTuple):
    """How one line compares with the other lines of its text."""

    wording: str  # the line with its numbers blanked
    template: str  # the line with its numbers and its rare words blanked
    group: Hashable  # equal for lines whose numbers can be compared column by column
    is_routine: bool
    peers: int = 0  # how many lines have its template or its commonest marker, if it is routine


def rare_limit(total: int) -> int:
    """Return how often something may occur among `total` lines and still be rare."""
    return max(_ALWAYS_RARE, total // _RARE_SHARE)


def compare(lines: Sequence[str]) -> list[Likeness]:
    """Return the likeness of each line.

    A line is routine if many lines have its template, and that template is most of the line. It is also routine if it
    has a marker, a word that a large share of the lines have in the same place (`PASSED`, `INFO`), and its rare words
    stand where other lines have rare words too. The second rule covers test names and free text.
    """
    wordings = [_BAR.sub(r"\1\1\1", _NUMBER.sub("#", line)) for line in lines]
    repeats, limit = Counter(wordings), rare_limit(len(lines))
    words = {wording: _WORD.findall(wording) for wording in repeats}
    spread = Counter(word for wording in wordings for word in set(words[wording]))
    templates = {wording: _template(words[wording], spread, limit) for wording in repeats}
    traits = {wording: _traits(template) for wording, template in templates.items()}
    template_counts = Counter(templates[wording] for wording in wordings)
    trait_counts = Counter(trait for wording in wordings for trait in traits[wording])
    marker_counts = Counter(marker for wording in wordings for marker in _markers(templates[wording]))

    def likeness(wording: str) -> Likeness:
        template = templates[wording]
        text = " ".join(template)
        marked = max((marker_counts[marker] for marker in _markers(template)), default=0)
        is_marked, peers = _MARKER_SHARE * marked >= len(lines), max(marked, template_counts[template])
        if template_counts[template] > limit and (is_marked or 2 * len(text) >= len(" ".join(words[wording]))):
            return Likeness(wording, text, text, True, peers)
        rarest = min(traits[wording], key=trait_counts.__getitem__)
        if is_marked and trait_counts[rarest] > limit:
            return Likeness(wording, text, rarest, True, peers)
        return Likeness(wording, text, wording, False)

    known = {wording: likeness(wording) for wording in repeats}
    found = [known[wording] for wording in wordings]
    for at in list(_with_rare_codes(lines, found)):
        found[at] = found[at]._replace(group=lines[at], is_routine=False)
    return found


def _template(words: list[str], spread: Counter[str], limit: int) -> tuple[str, ...]:
    """Return the words, with one wildcard for each run of rare ones."""
    runs = groupby(words, key=lambda word: spread[word] > limit)
    return tuple(word for is_common, run in runs for word in (run if is_common else [_VARIES]))


def _traits(template: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Return a template's words, and its pairs of adjacent words that hold a wildcard or an end of the line.

    Pairs of two common words are left out: ten users times ten paths make a hundred pairs, and none is news.
    """
    pairs = [pair for pair in pairwise(("", *template, "")) if _VARIES in pair or "" in pair]
    return list(dict.fromkeys([*((word,) for word in template), *pairs]))


def _markers(template: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    """Yield the words near either end of a template, with their places."""
    places = (at for at in _MARKER_PLACES if -len(template) <= at < len(template))
    return ((at, template[at]) for at in places if _LETTER.search(template[at]))


def _with_rare_codes(lines: Sequence[str], found: Sequence[Likeness]) -> Iterator[int]:
    """Yield the routine lines that have a rare number where their like have one of a few: a 500 among 200s."""
    columns: defaultdict[Hashable, defaultdict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for at, line in enumerate(lines):
        if found[at].is_routine:
            codes = _CODE.findall(line)
            for column, code in enumerate(codes):
                columns[found[at].group, len(codes), column][code].append(at)
    for places in columns.values():
        total = sum(map(len, places.values()))
        rare = [at for same in places.values() if len(same) <= rare_limit(total) for at in same]
        if len(rare) * _MARKER_SHARE <= total and len(places) <= _MARKER_SHARE:
            yield from rare
