"""Marks the words that differ between two texts."""

import re
import time
from bisect import bisect
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from diff_match_patch import diff_match_patch

from pxcache_core.diagnostics.diff import EXCERPT_CHARS, Excerpt, first_difference

_WORDS = re.compile(r"\w+|[^\S\n]+|.", re.DOTALL)
_SPACED_WORDS = re.compile(r"\s*(?:\w+|\S)")  # a word or a sign, with the white space before it
TIME_LIMIT_S = 0.5  # after that, what is left to compare is marked whole
_MOST_CHAR_PAIRS = 1_000_000  # aligning the words of unlike texts takes time in proportion to both lengths
_LEAST_SHARED = 0.5  # of the shorter text; texts that are less alike share words by chance
_SHORTEST_RUN = 8  # words and signs
_TELLING_RUN = 16  # long texts that share only shorter runs do so by chance

Aligned = list[tuple[str, str]]  # two texts, cut into stretches that are either equal or replace each other


class Span(NamedTuple):
    text: str
    differs: bool


class _Run(NamedTuple):
    """Words that follow each other in both texts: where they start in the later one and in the earlier one."""

    new: int
    old: int
    length: int


class Highlighted(NamedTuple):
    """Two texts, each split into the spans that differ from the other and those that do not."""

    before: list[Span]
    after: list[Span]


def highlight(before: str, after: str) -> Highlighted:
    """Compare two texts line by line, and then word by word within the lines that were replaced."""
    deadline = time.time() + TIME_LIMIT_S
    aligned: Aligned = []
    for old, new in align(before.splitlines(keepends=True), after.splitlines(keepends=True), deadline):
        old_lines = old.splitlines(keepends=True)
        new_lines = new.splitlines(keepends=True)
        if len(old_lines) == len(new_lines):
            for old_line, new_line in zip(old_lines, new_lines, strict=True):
                aligned += _align_words(old_line, new_line, deadline)
        else:
            aligned += _align_words(old, new, deadline)
    return _highlighted(aligned)


def highlight_excerpt(excerpt: Excerpt) -> Highlighted:
    """Mark the text around a cache break. If the two are unlike from the break on, all of that is marked."""
    start = excerpt.before
    aligned = align(_WORDS.findall(start + excerpt.a), _WORDS.findall(start + excerpt.b), time.time() + TIME_LIMIT_S)
    if not _are_alike(excerpt.a, excerpt.b, _shared_chars(aligned) - len(start)):
        return _highlighted([(start, start), (excerpt.a, excerpt.b)])
    is_cut_off = max(len(excerpt.a), len(excerpt.b)) == EXCERPT_CHARS
    differences = [old != new for old, new in aligned]
    if is_cut_off and any(differences[:-1]) and differences[-1]:
        aligned.pop()  # after a change of length, the two sides are cut off at different words
    return _highlighted(aligned)


def _align_words(old: str, new: str, deadline: float) -> Aligned:
    """Align the words of two stretches. If one holds the other, only their ends are compared."""
    if old in new or new in old:
        return _align_ends(old, new)
    if len(old) * len(new) > _MOST_CHAR_PAIRS:
        return _align_runs(old, new, deadline)
    aligned = align(_WORDS.findall(old), _WORDS.findall(new), deadline)
    if _are_alike(old, new, _shared_chars(aligned)):
        return aligned
    return [(old, new)]


def _align_runs(old: str, new: str, deadline: float) -> Aligned:
    """Align two long stretches by the runs of words that they share, however each is spaced.

    A JSON result that was cut needs this. It is written on one line, and its records are too alike for single words.
    """
    old_words = _SPACED_WORDS.findall(old)
    new_words = _SPACED_WORDS.findall(new)
    stand_ins: dict[str, str] = {}
    old_text, new_text = (
        "".join(stand_ins.setdefault(word.lstrip(), chr(len(stand_ins))) for word in words)
        for words in (old_words, new_words)
    )
    runs = _in_order(_shared_runs(old_text, new_text, deadline))
    if all(run.length < _TELLING_RUN for run in runs):
        return _align_ends(old, new)
    old_starts = list(accumulate(map(len, old_words), initial=0))
    new_starts = list(accumulate(map(len, new_words), initial=0))
    aligned: Aligned = []
    old_done = 0
    new_done = 0
    for run in runs:
        aligned += _align_ends(old[old_done : old_starts[run.old]], new[new_done : new_starts[run.new]])
        for at in range(run.length):
            aligned += _align_ends(old_words[run.old + at], new_words[run.new + at])
        old_done = old_starts[run.old + run.length]
        new_done = new_starts[run.new + run.length]
    return aligned + _align_ends(old[old_done:], new[new_done:])


def _shared_runs(old: str, new: str, deadline: float) -> Iterator[_Run]:
    """Go through `new`, and yield at each place the longest run that `old` has too. A character stands for a word."""
    at = 0
    old_end = 0
    while at + _SHORTEST_RUN <= len(new) and time.time() < deadline:
        length = 0
        found = old.find(new[at : at + _SHORTEST_RUN])
        while found >= 0:
            start = found
            length = first_difference(old[start:], new[at:])
            found = old.find(new[at : at + length + 1], start) if at + length < len(new) else -1
        if length:
            start = max(old.find(new[at : at + length], old_end), start)  # of equal runs, the next is the likeliest
            old_end = start + length
            yield _Run(at, start, length)
        at += length or 1


def _in_order(runs: Iterable[_Run]) -> list[_Run]:
    """Return the parts of runs that are in the same order in both texts. Where two clash, the longer one stays."""
    kept: list[_Run] = []
    for run in sorted(runs, key=lambda run: -run.length):
        place = bisect(kept, run)
        start = run.old
        end = run.old + run.length
        if place:
            start = max(start, kept[place - 1].old + kept[place - 1].length)
        if place < len(kept):
            end = min(end, kept[place].old)
        if end - start >= _SHORTEST_RUN:
            kept.insert(place, _Run(run.new + start - run.old, start, end - start))
    return kept


def _align_ends(old: str, new: str) -> Aligned:
    """Cut two texts into the start that they share, what lies between, and the end that they share."""
    ending = old[len(old) - first_difference(old[::-1], new[::-1]) :]
    old = old.removesuffix(ending)
    new = new.removesuffix(ending)
    start = first_difference(old, new)
    return [(old[:start], new[:start]), (old[start:], new[start:]), (ending, ending)]


def align(old: Sequence[str], new: Sequence[str], deadline: float) -> Aligned:
    """Align two lists of lines or of words. What is not compared by the deadline counts as replaced."""
    aligned = []
    old_start = 0
    new_start = 0
    for old_index, new_index in _matches(old, new, deadline):
        aligned.append(("".join(old[old_start:old_index]), "".join(new[new_start:new_index])))
        aligned.append((old[old_index], new[new_index]))
        old_start = old_index + 1
        new_start = new_index + 1
    aligned.append(("".join(old[old_start:]), "".join(new[new_start:])))
    return [stretch for stretch in aligned if any(stretch)]


def _matches(old: Sequence[str], new: Sequence[str], deadline: float) -> Iterator[tuple[int, int]]:
    """Yield the indexes in both lists of each piece that was kept.

    The library compares characters, so a character stands in for each piece. Its time grows with the number of
    differences, so it is not shown the pieces that only one list has.
    """
    stand_ins = {piece: chr(number) for number, piece in enumerate(set(old) & set(new))}
    old_indexes = (index for index, piece in enumerate(old) if piece in stand_ins)
    new_indexes = (index for index, piece in enumerate(new) if piece in stand_ins)
    old_text = "".join(stand_ins.get(piece, "") for piece in old)
    new_text = "".join(stand_ins.get(piece, "") for piece in new)
    for operation, text in diff_match_patch().diff_main(old_text, new_text, checklines=False, deadline=deadline):
        for _ in text:
            if operation == diff_match_patch.DIFF_EQUAL:
                yield next(old_indexes), next(new_indexes)
            elif operation == diff_match_patch.DIFF_DELETE:
                next(old_indexes)
            else:
                next(new_indexes)


def _shared_chars(aligned: Aligned) -> int:
    return sum(len(old) for old, new in aligned if old == new)


def _are_alike(old: str, new: str, shared_chars: int) -> bool:
    return shared_chars >= _LEAST_SHARED * min(len(old), len(new))


def _highlighted(aligned: Aligned) -> Highlighted:
    before = [Span(old, old != new) for old, new in aligned if old]
    after = [Span(new, old != new) for old, new in aligned if new]
    return Highlighted(_merged(before), _merged(after))


def _merged(spans: list[Span]) -> list[Span]:
    runs = groupby(spans, key=lambda span: span.differs)
    return [Span("".join(span.text for span in run), differs) for differs, run in runs]
