"""Orders the lines that are worth keeping, for when there is no room for them all."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import count, zip_longest

from pxcache_core.cutting.lines import is_plain_ascii, lines_with, quickest, replace_in_lines
from pxcache_core.cutting.templates import Similarity, rare_limit

FAILURE = re.compile(
    r"\b(?:ERROR|FAILED|FAIL|FATAL|Traceback|panicked)\b|(?:[Ee]rror|Exception|fatal|panic)(?::|\[| TS\d)"
    r"|\d:?\s++(?:fatal )?error\b|^\s*+[Ee]rror\b|^E {2}|^\s*+not ok|ERR!|npm error|[✗✘✕✖❌]"
    r'|(?i:"(?:fail(?:ed|ure)?|error|fatal)"(?:[,}]|: ?(?:true|"[^"]|\{")))'
)
"""The usual ways to report a failure. They only raise a line's rank: a rare line is kept without them."""

_FAILURE_KEYWORDS = ("error", "err!", "fail", "fatal", "panic", "exception", "traceback", "not ok", "\ne  ", *"✗✘✕✖❌")
"""Every match of FAILURE holds one of these. Looking for them first is thirty times quicker."""

MANY = 50
"""Up to this many similar lines may each be news, such as failures or the entries of a listing."""

_TROUBLE = ("error", "exception", "fatal", "panic", "fail", "denied", "segmentation", "assert")
_LOCATION = re.compile(r"\.[A-Za-z]\w{0,9}(?::\d++(?::\d++)?+|\(\d++(?:,\d++)?\)) ?[:\uff1a] ?\S")
_CAPITALS = re.compile(r"[A-ZÀ-ÞΑ-ΩА-Я](?<![\w./-].)[A-ZÀ-ÞΑ-ΩА-Я]{2,}+(?![\w./-])")
_LABEL = re.compile(r"(?<![\w./-])(?:[A-ZÀ-ÞΑ-ΩА-Я]{3,}+(?![\w./-])|[^\W\d]{2,}+(?= ?:\s|\uff1a))")
_COLON = re.compile(r":\s")
_LOWER_CASE_RUN = re.compile(r"[a-z](?:(?<!\w.)[\w#./-]*+|\w*+)")  # which lies within one _CHARACTER_RUN
_CHARACTER_RUN = re.compile(r"([A-Z]{2,}+(?![a-z]))|([A-Za-z#][\w#./-]*+)|\w++")
_OPENING_CHARS = 200
_SHORT_RUN = 40  # lines
_RARE_RUN = re.compile(b"\0+")

_Kind = tuple[str, tuple[str, ...]]  # a shape and labels


def failing_lines(lines: list[str]) -> list[int]:
    """Return the indexes of the lines that report a failure in one of the usual ways."""
    return [at for at in lines_with(lines, _FAILURE_KEYWORDS) if FAILURE.search(lines[at])]


def short_runs(similarity: Similarity) -> dict[int, int]:
    """Return the lines that are in a short run of rare lines, each with the length of its run.

    Such a run interrupts routine output, so its lines are likely to be one message.
    """
    lengths = {}
    for run in _RARE_RUN.finditer(bytes(similarity.is_routine)):
        places = range(run.start(), run.end())
        if len(places) <= _SHORT_RUN:
            lengths.update(dict.fromkeys(places, len(places)))
    return lengths


class Ranking:
    """Ranks the lines of one text. Its methods return indexes of lines, the most telling first.

    Lines are told apart by their *kind*, which is coarser than a template and so works even where every line is rare.
    A kind is a *shape*, which is the punctuation and the classes of characters in a line's first two words, and
    *labels*, which are its first words that are in capitals or stand before a colon.
    """

    def __init__(self, lines: list[str], similarity: Similarity) -> None:
        self._lines = lines
        self._similarity = similarity
        self._limit = rare_limit(len(lines))
        kinds, numbers = _kinds(list(similarity.first_lines))
        by_first = dict(zip(similarity.first_lines.values(), numbers, strict=True))
        self._kinds = list(map(by_first.__getitem__, similarity.firsts))
        self._kind_counts = Counter(self._kinds)
        shape_counts: Counter[str] = Counter()
        for (shape, _), kind in kinds.items():
            shape_counts[shape] += self._kind_counts[kind]
        self._shape_counts = {kind: shape_counts[shape] for (shape, _), kind in kinds.items()}
        self._labelled = [kind for (_, labels), kind in kinds.items() if labels]

    def failures(self) -> list[int]:
        """Return the lines that report a failure, and after them those that report a place in a file.

        A warning has a place in a file too, and many warnings must not crowd out an error.
        """
        failing = set(failing_lines(self._lines))

        def is_news(at: int) -> bool:
            return self._similarity.repeats[at] <= MANY or self._similarity.firsts[at] == at

        uncommon = {kind for kind, lines in self._kind_counts.items() if lines <= MANY}
        located = {at for at in self._of_kinds(uncommon) if _LOCATION.search(self._lines[at])}
        places = sorted({*filter(is_news, failing), *(located - failing)})
        return sorted(self._ordered(filter(self._is_fresh, places)), key=lambda at: at not in failing)

    def unusual(self) -> list[int]:
        """Return the rare lines that stand out: by a label, a shape or a word of trouble, or amid routine lines."""
        is_routine = self._similarity.is_routine

        def ordered_rare(places: Iterable[int]) -> list[int]:
            rare = [at for at in places if not is_routine[at] and self._is_fresh(at) and self._lines[at].strip()]
            return self._ordered(rare)

        labelled = {kind for kind in self._labelled if self._kind_counts[kind] <= self._limit}
        odd_shapes = {kind for kind, lines in self._shape_counts.items() if lines <= self._limit}
        run_lengths = short_runs(self._similarity)
        rare_places = [at for at, routine in enumerate(is_routine) if not routine]
        troubled = lines_with(map(self._lines.__getitem__, rare_places), _TROUBLE)
        rankings = (
            ordered_rare(self._of_kinds(labelled)),
            ordered_rare(self._of_kinds(odd_shapes)),
            sorted(ordered_rare(run_lengths), key=run_lengths.__getitem__),
            ordered_rare(map(rare_places.__getitem__, troubled)),
        )
        in_turn = (at for places in zip_longest(*rankings) for at in places if at is not None)
        return list(dict.fromkeys(in_turn))

    def _of_kinds(self, kinds: set[int]) -> list[int]:
        if not kinds:
            return []
        return [at for at, kind in enumerate(self._kinds) if kind in kinds]

    def _is_fresh(self, at: int) -> bool:
        """Return whether a line is rare in its wording, or else the first with its exact text."""
        return self._similarity.repeats[at] <= self._limit or self._first_copies[self._lines[at]] == at

    @cached_property
    def _first_copies(self) -> dict[str, int]:
        """The index of the first line with each text."""
        return dict(zip(reversed(self._lines), reversed(range(len(self._lines))), strict=True))

    def _ordered(self, places: Iterable[int]) -> list[int]:
        """Take one line of each kind in turn, so that no kind crowds out another, and rare kinds first."""
        taken: Counter[int] = Counter()
        keys = []
        for at in places:
            kind = self._kinds[at]
            keys.append((taken[kind], self._kind_counts[kind], self._shape_counts[kind], at))
            taken[kind] += 1
        return [key[-1] for key in sorted(keys)]


def _kinds(wordings: list[str]) -> tuple[dict[_Kind, int], list[int]]:
    """Number the kinds. Return the number of each distinct kind, and that of each wording's kind."""
    openings = [wording[:_OPENING_CHARS] for wording in wordings]
    first_words = [" ".join(opening.split(None, 2)[:2]) for opening in openings]
    outlines = replace_in_lines(first_words, _LOWER_CASE_RUN, "a")  # have the same shapes, and far fewer differ
    shapes = {outline: _CHARACTER_RUN.sub(_class_of, outline) for outline in set(outlines)}
    labels = (tuple(found[:2]) for found in _labels(openings))
    kinds: dict[_Kind, int] = {}
    numbers = list(map(kinds.setdefault, zip(map(shapes.__getitem__, outlines), labels, strict=True), count()))
    return kinds, numbers


def _labels(openings: list[str]) -> Iterator[list[str]]:
    """Yield the labels of each opening. One without a colon before a space can only have labels in capitals."""
    text = "".join(openings)
    find_capitals = quickest(_CAPITALS, is_plain_ascii(text)).findall
    if "\uff1a" not in text and not _COLON.search(text):
        return map(find_capitals, openings)
    find_labels = quickest(_LABEL, is_plain_ascii(text)).findall
    return (find_labels(line) if "\uff1a" in line or _COLON.search(line) else find_capitals(line) for line in openings)


def _class_of(run: re.Match[str]) -> str:
    if run[1]:
        return "A"
    if run[2]:
        return "a"
    return "é"
