"""Marks what differs between two texts: whole lines first, and then words within the lines that were replaced."""

import re
from collections.abc import Iterable, Iterator, Sequence
from difflib import SequenceMatcher
from itertools import groupby
from typing import NamedTuple

from pxcache_core.diagnostics.diff import EXCERPT_CHARS, Excerpt, first_difference

_WORDS = re.compile(r"\w+|[^\S\n]+|.", re.DOTALL)
_MOST_PAIRS = 1_000_000  # of pieces, in one comparison; difflib takes seconds on more
_LEAST_LIKENESS = 0.5  # texts that are less alike share words by chance


class Span(NamedTuple):
    text: str
    differs: bool


class Highlighted(NamedTuple):
    """Each side's spans add up to its whole text."""

    before: list[Span]
    after: list[Span]


Pair = tuple[str, str]  # a stretch of each text


def highlight(before: str, after: str) -> Highlighted:
    return _marked(_by_line(before.splitlines(keepends=True), after.splitlines(keepends=True)))


def highlight_excerpt(excerpt: Excerpt) -> Highlighted:
    """Mark the text around a cache break. If it is unlike from the break on, all of that is marked."""
    start, old, new = excerpt.before, excerpt.a, excerpt.b
    pairs = _aligned(_WORDS.findall(start + old), _WORDS.findall(start + new))
    if _shared(pairs) - len(start) < _LEAST_LIKENESS * min(len(old), len(new)):
        return _marked([(start, start), (old, new)])
    is_cut_off = max(len(old), len(new)) == EXCERPT_CHARS
    if is_cut_off and any(was != now for was, now in pairs[:-1]) and pairs[-1][0] != pairs[-1][1]:
        pairs.pop()  # after a change of length, the two sides end at different places
    return _marked(pairs)


def _by_line(old: Sequence[str], new: Sequence[str]) -> Iterator[Pair]:
    if len(old) * len(new) > _MOST_PAIRS and len(old) != len(new):
        yield from _by_presence(old, new)
        return
    stretches = _stretches(old, new) if len(old) * len(new) <= _MOST_PAIRS else [(old, new)]
    for was, now in stretches:
        for pair in zip(was, now, strict=True) if len(was) == len(now) else [("".join(was), "".join(now))]:
            yield from _by_word(*pair)


def _by_presence(old: Sequence[str], new: Sequence[str]) -> Iterator[Pair]:
    """Pair the lines of two long texts in one pass, passing over those that the other text lacks."""
    in_old, at = set(old), 0
    for line in old:
        while at < len(new) and new[at] not in in_old:
            yield "", new[at]
            at += 1
        is_kept = at < len(new) and new[at] == line
        yield line, line * is_kept
        at += is_kept
    yield "", "".join(new[at:])


def _by_word(was: str, now: str) -> list[Pair]:
    if was == now or not (was and now):
        return [(was, now)]
    if now in was or was in now or len(was) * len(now) > _MOST_PAIRS:
        return _by_ends(was, now)
    pairs = _aligned(_WORDS.findall(was), _WORDS.findall(now))
    return pairs if _shared(pairs) >= _LEAST_LIKENESS * min(len(was), len(now)) else [(was, now)]


def _by_ends(was: str, now: str) -> list[Pair]:
    """Pair the start and the end that two texts share, and what lies between."""
    end = first_difference(was[::-1], now[::-1])
    old, new, ending = was[: len(was) - end], now[: len(now) - end], was[len(was) - end :]
    start = first_difference(old, new)
    return [(old[:start], new[:start]), (old[start:], new[start:]), (ending, ending)]


def _aligned(old: Sequence[str], new: Sequence[str]) -> list[Pair]:
    return [("".join(was), "".join(now)) for was, now in _stretches(old, new)]


def _stretches(old: Sequence[str], new: Sequence[str]) -> list[tuple[Sequence[str], Sequence[str]]]:
    return [(old[a:b], new[c:d]) for _, a, b, c, d in SequenceMatcher(None, old, new).get_opcodes()]


def _shared(pairs: Iterable[Pair]) -> int:
    return sum(len(was) for was, now in pairs if was == now)


def _marked(pairs: Iterable[Pair]) -> Highlighted:
    pairs = list(pairs)

    def side(at: int) -> list[Span]:
        runs = groupby((pair for pair in pairs if pair[at]), key=lambda pair: pair[0] != pair[1])
        return [Span("".join(pair[at] for pair in run), differs) for differs, run in runs]

    return Highlighted(side(0), side(1))
