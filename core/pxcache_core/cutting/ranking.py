"""Orders the lines that are worth keeping, for when there is no room for them all."""

import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby, zip_longest
from typing import NamedTuple

from pxcache_core.cutting.templates import Likeness, rare_limit

FAILURE = re.compile(
    r"\b(?:ERROR|FAILED|FAIL|FATAL|Traceback|panicked)\b|(?:[Ee]rror|Exception|fatal|panic)(?::|\[| TS\d)"
    r"|\d:?\s++(?:fatal )?error\b|^\s*+[Ee]rror\b|^E {2}|^\s*+not ok|ERR!|npm error|[✗✘✕✖❌]"
    r'|(?i:"(?:fail(?:ed|ure)?|error|fatal)"(?:[,}]|: ?(?:true|"[^"]|\{")))'
)
"""The usual ways to report a failure. They only raise a line's rank: a rare line is kept without them."""

MANY = 50
"""Up to this many similar lines may each be news, such as failures or the entries of a listing."""

_TROUBLE = re.compile(r"error|exception|fatal|panic|fail|denied|segmentation|assert", re.IGNORECASE)
_LOCATION = re.compile(r"\.[A-Za-z]\w{0,9}(?::\d++(?::\d++)?+|\(\d++(?:,\d++)?\)) ?[:\uff1a] ?\S")
_LABEL = re.compile(r"(?<![\w./-])(?:[A-ZÀ-ÞΑ-ΩА-Я]{3,}+(?![\w./-])|[^\W\d]{2,}+(?= ?:\s|\uff1a))")
_CHARACTER_RUN = re.compile(r"([A-Z]{2,}+(?![a-z]))|([A-Za-z#][\w#./-]*+)|\w++")
_OPENING_CHARS = 200
_SHORT_RUN = 40  # lines


class Ranking(NamedTuple):
    """Indexes of lines, the most telling first."""

    failures: list[int]
    unusual: list[int]


class _Kind(NamedTuple):
    """A coarser likeness than the template, which tells lines apart even where every one of them is rare."""

    shape: str  # the punctuation and the classes of characters in its first two words
    labels: tuple[str, ...]  # its first words in capitals or before a colon


def rank(lines: Sequence[str], likenesses: Sequence[Likeness]) -> Ranking:
    """Return the lines that report a failure or a place in a file, and the rare lines that stand out in other ways."""
    wordings = Counter(likeness.wording for likeness in likenesses)
    known = {wording: _kind(wording) for wording in wordings}
    kinds = [known[likeness.wording] for likeness in likenesses]
    kind_counts, shape_counts = Counter(kinds), Counter(kind.shape for kind in kinds)
    limit = rare_limit(len(lines))

    def ordered(places: Iterable[int]) -> list[int]:
        """Takes one line of each kind in turn, so that no kind crowds out another, and rare kinds first."""
        places = list(places)
        turns = dict(zip(places, occurrences(kinds[at] for at in places), strict=True))
        return sorted(places, key=lambda at: (turns[at], kind_counts[kinds[at]], shape_counts[kinds[at].shape]))

    def is_failure(at: int) -> bool:
        if FAILURE.search(lines[at]):
            return wordings[likenesses[at].wording] <= MANY or turn_in_wording[at] == 0
        return kind_counts[kinds[at]] <= MANY and bool(_LOCATION.search(lines[at]))

    turn_in_wording = occurrences(likeness.wording for likeness in likenesses)
    firsts = [
        at for at, turn in enumerate(occurrences(lines)) if turn == 0 or wordings[likenesses[at].wording] <= limit
    ]
    rare = [at for at in firsts if not likenesses[at].is_routine and lines[at].strip()]
    run_lengths = short_runs(likenesses)
    unusual = (
        ordered(at for at in rare if kinds[at].labels and kind_counts[kinds[at]] <= limit),
        ordered(at for at in rare if shape_counts[kinds[at].shape] <= limit),
        sorted(ordered(at for at in rare if run_lengths[at]), key=run_lengths.__getitem__),
        ordered(at for at in rare if _TROUBLE.search(lines[at])),
    )
    in_turn = (at for places in zip_longest(*unusual) for at in places if at is not None)
    # A warning has a place in a file too, and many of them must not crowd out an error.
    failures = sorted(ordered(filter(is_failure, firsts)), key=lambda at: not FAILURE.search(lines[at]))
    return Ranking(failures, list(dict.fromkeys(in_turn)))


def short_runs(likenesses: Sequence[Likeness]) -> list[int]:
    """Return for each line the length of the short run of rare lines that it is in, or 0.

    Such a run interrupts routine output, so its lines are likely to be one message.
    """
    lengths: list[int] = []
    for is_routine, run in groupby(likeness.is_routine for likeness in likenesses):
        length = len(list(run))
        lengths += [0 if is_routine or length > _SHORT_RUN else length] * length
    return lengths


def occurrences(keys: Iterable[Hashable]) -> list[int]:
    """Return for each key how many equal keys came before it."""
    seen: Counter[Hashable] = Counter()
    counts = []
    for key in keys:
        counts.append(seen[key])
        seen[key] += 1
    return counts


def _kind(wording: str) -> _Kind:
    opening = wording[:_OPENING_CHARS]
    words = " ".join(opening.split()[:2])
    shape = _CHARACTER_RUN.sub(lambda run: "A" if run[1] else "a" if run[2] else "é", words)
    return _Kind(shape, tuple(_LABEL.findall(opening)[:2]))
