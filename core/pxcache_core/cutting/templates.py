"""Finds the routine lines of any text, by comparing each line with the others. It knows no language and no tool.

A line's *wording* is the line with its numbers blanked. Its *template* is the wording with a wildcard for each run of
rare words. A *marker* is a word that a large share of the lines have in the same place, such as `PASSED` or `INFO`.

A line is routine if many lines have its template, and that template has a marker or is most of the line. It is also
routine if it has a marker, and its rare words stand where other lines have rare words too. That second rule covers
test names and free text. Each distinct wording and template is judged once, however many lines have it.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import chain, compress, count, groupby, pairwise
from typing import NamedTuple

from pxcache_core.cutting.lines import edit_lines, is_plain_ascii, quickest, replace_in_lines

_WILDCARD = "*"
# These patterns take their first character before they look behind it, which lets the search skip most of a text.
_NUMBER = re.compile(  # a word of seven or more hexadecimal digits, or decimal digits with their separators
    r"[\da-f](?:[0-9a-f](?<=\b[0-9a-f]{2})[0-9a-f]{5,}+\b|(?<=\d)\d*+(?:[.:,-]\d++)*+)"
)
_DECIMAL = re.compile(r"\d\d*+(?:[.:,-]\d++)*+")  # the same, in a text without seven hexadecimal digits in a row
_HEX_TO_ZERO = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_CODE = re.compile(r"\d(?<![\w.-]\d)(?<!\d:\d)\d{0,3}+(?![\w.:%/-])")  # a small whole number, such as a status
_BAR = re.compile(r"([^0-9A-Za-z_ \n])\1\1\1++(?<![\w\s])")  # a rule or a progress bar, whose length means nothing
_EQUALS_SIGNS = re.compile(r'=(?:(?<=[^\s,"=]=)|=*+)')  # one that ends a word, or a run of them
_LETTER = re.compile(r"[^\W\d]|^[^\x00-\x7f]+$")  # or a sign on its own, such as a tick
_RARE_SHARE = 50  # what occurs in one line of this many, or less often, is rare
_ALWAYS_RARE = 3  # occurrences
_MARKER_SHARE = 8  # a marker is in at least one line of this many
_MARKER_PLACES = (0, 1, 2, -3, -2, -1)
_MOST_CODES = 8  # a column with more distinct numbers holds measurements, and none of them is news

_Words = tuple[str, ...]


class Similarity(NamedTuple):
    """How the lines of a text compare with one another. Each list has one entry for each line."""

    first_lines: dict[str, int]  # the index of the first line with each wording
    firsts: list[int]  # the index of the first line with its wording
    repeats: list[int]  # how many lines have its wording
    templates: list[str]
    is_routine: list[bool]
    peers: list[int]  # how many lines have its template or its commonest marker


class _Verdict(NamedTuple):
    """What holds for all lines with one template."""

    template: str
    peers: int
    group: Hashable  # equal for routine lines whose numbers can be compared column by column; None if none is routine
    must_be_most: bool  # a line is routine only if the template is at least half of it


def rare_limit(total: int) -> int:
    """Return how often something may occur among `total` lines and still be rare."""
    return max(_ALWAYS_RARE, total // _RARE_SHARE)


def compare(lines: list[str]) -> Similarity:
    """Return how each of the lines compares with the others."""
    first_lines, firsts = _wordings(lines)
    repeats = Counter(firsts)
    by_first = dict(zip(repeats, _verdicts(list(first_lines), list(repeats.values())), strict=True))
    verdicts = list(map(by_first.__getitem__, firsts))
    is_routine = [verdict.group is not None for verdict in verdicts]
    for at in _with_rare_codes(lines, verdicts):
        is_routine[at] = False
    return Similarity(
        first_lines=first_lines,
        firsts=firsts,
        repeats=list(map(repeats.__getitem__, firsts)),
        templates=[verdict.template for verdict in verdicts],
        is_routine=is_routine,
        peers=[verdict.peers for verdict in verdicts],
    )


def _wordings(lines: list[str]) -> tuple[dict[str, int], list[int]]:
    """Return the index of the first line with each wording: by the wording, and for each line."""
    numberless: dict[str, int] = {}
    firsts = list(map(numberless.setdefault, edit_lines(lines, _without_numbers), count()))
    distinct = list(numberless)
    wordings = replace_in_lines(distinct, _BAR, r"\1\1\1")
    if wordings is distinct:
        return numberless, firsts
    first_lines: dict[str, int] = {}
    merged = {
        at: first_lines.setdefault(wording, at) for wording, at in zip(wordings, numberless.values(), strict=True)
    }
    return first_lines, list(map(merged.__getitem__, firsts))


def _without_numbers(text: str) -> str:
    may_have_hex = b"0000000" in text.encode().translate(_HEX_TO_ZERO)
    return quickest(_NUMBER if may_have_hex else _DECIMAL, is_plain_ascii(text)).sub("#", text)


def _verdicts(wordings: list[str], repeats: list[int]) -> list[_Verdict]:
    """Return the verdict on each wording, given how many lines have it."""
    spaced = edit_lines(wordings, _with_words_apart)
    common = _common_words(spaced, repeats)
    by_common_words = defaultdict(list)
    for at, wording in enumerate(spaced):
        by_common_words[tuple(map(common.get, wording.split()))].append(at)
    by_template: defaultdict[_Words, list[int]] = defaultdict(list)
    for words, places in by_common_words.items():
        by_template[_template(words)] += places
    judge = _Judge({template: sum(map(repeats.__getitem__, places)) for template, places in by_template.items()})
    verdicts = {}
    for template, places in by_template.items():
        verdict = judge.verdict(template)
        verdicts.update(dict.fromkeys(places, verdict))
        if verdict.must_be_most:
            longer = [at for at in places if len(" ".join(spaced[at].split())) > 2 * len(verdict.template)]
            verdicts.update(dict.fromkeys(longer, verdict._replace(group=None)))
    return list(map(verdicts.__getitem__, range(len(wordings))))


def _with_words_apart(text: str) -> str:
    """Return `text` with a space between any two words. Commas and quotes part words, and `=` ends one."""
    text = text.replace(",", " ").replace('"', " ")
    if "==" in text:
        return _EQUALS_SIGNS.sub(r"\g<0> ", text)
    return text.replace("=", "= ")


def _common_words(wordings: list[str], repeats: list[int]) -> dict[str, str]:
    """Return the words that are not rare, each mapped to itself. `repeats` says how many lines have each wording."""
    spread = Counter(chain.from_iterable(map(set, map(str.split, wordings))))
    for wording, lines in zip(wordings, repeats, strict=True):
        if lines > 1:
            for word in set(wording.split()):
                spread[word] += lines - 1
    limit = rare_limit(sum(repeats))
    return {word: word for word, lines in spread.items() if lines > limit}


def _template(words: tuple[str | None, ...]) -> _Words:
    """Return the words with one wildcard for each run of rare ones, which are given as None."""
    template: list[str] = []
    for word, run in groupby(words):
        if word is None:
            template.append(_WILDCARD)
        else:
            template += [word for _ in run]
    return tuple(template)


class _Judge:
    """Judges templates, given how many lines have each."""

    def __init__(self, counts: dict[_Words, int]) -> None:
        self._counts = counts
        self._total = sum(counts.values())
        self._limit = rare_limit(self._total)
        self._markers = {template: _markers(template) for template in counts}
        self._marker_counts: Counter[tuple[int, str]] = Counter()
        for template, lines in counts.items():
            for marker in self._markers[template]:
                self._marker_counts[marker] += lines

    def verdict(self, template: _Words) -> _Verdict:
        text = " ".join(template)
        marked = max(map(self._marker_counts.__getitem__, self._markers[template]), default=0)
        is_marked = _MARKER_SHARE * marked >= self._total
        peers = max(marked, self._counts[template])
        if self._counts[template] > self._limit:
            return _Verdict(text, peers, group=text, must_be_most=not is_marked)
        if is_marked:
            rarest = min(_traits(template), key=self._trait_counts.__getitem__)
            if self._trait_counts[rarest] > self._limit:
                return _Verdict(text, peers, group=rarest, must_be_most=False)
        return _Verdict(text, peers, group=None, must_be_most=False)

    @cached_property
    def _trait_counts(self) -> Counter[_Words]:
        counts: Counter[_Words] = Counter()
        for template, lines in self._counts.items():
            for trait in _traits(template):
                counts[trait] += lines
        return counts


def _traits(template: _Words) -> list[_Words]:
    """Return a template's words, and its pairs of adjacent words that hold a wildcard or an end of the line.

    Pairs of two common words are left out: ten users times ten paths make a hundred pairs, and none is news.
    """
    pairs = [pair for pair in pairwise(("", *template, "")) if _WILDCARD in pair or "" in pair]
    return list(dict.fromkeys([*zip(template), *pairs]))


def _markers(template: _Words) -> list[tuple[int, str]]:
    """Return the words near either end of a template, with their places."""
    length = len(template)
    return [(at, template[at]) for at in _MARKER_PLACES if -length <= at < length and _LETTER.search(template[at])]


def _with_rare_codes(lines: list[str], verdicts: list[_Verdict]) -> Iterator[int]:
    """Yield the routine lines that have a rare number where similar lines have one of a few: a 500 among 200s."""
    find_codes = quickest(_CODE, is_plain_ascii("".join(lines))).findall
    groups = defaultdict(list)
    for at, verdict in enumerate(verdicts):
        groups[verdict.group].append(at)
    groups.pop(None, None)
    for places in groups.values():
        rows = list(map(find_codes, map(lines.__getitem__, places)))
        widths = list(map(len, rows))
        table = sorted(range(len(rows)), key=widths.__getitem__)
        for _, run in groupby(table, key=widths.__getitem__):
            alike = list(run)  # the lines with equally many codes
            for column in zip(*map(rows.__getitem__, alike), strict=True):
                rare = _rare_codes(column)
                if rare:
                    yield from (places[row] for row in compress(alike, map(rare.__contains__, column)))


def _rare_codes(column: tuple[str, ...]) -> set[str]:
    """Return the numbers that stand out in a column, where nearly all lines have one of a few others."""
    if len(set(column)) > _MOST_CODES:
        return set()
    counts = Counter(column)
    rare = {code for code, lines in counts.items() if lines <= rare_limit(len(column))}
    if sum(counts[code] for code in rare) * _MOST_CODES > len(column):
        return set()
    return rare
