"""Finds the fragile strings of a text: the paths, ids and names that an agent must copy exactly.

A *fact sheet* lists them as text beside pages, which a model might misread, or in the stub of a masked result.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from math import log2, sqrt

_LONGEST_FACT = 200
_SHORTEST_FACT = 3
_MOST_URLS = 4
_MOST_CANDIDATES = 2000
"""Bounds the work on one sheet, however large the text and the budget."""

# The first pattern to match a whole word names its kind. The weight says how likely it is to be copied and misread.
_KINDS = {
    "uuid": (9.0, r"[0-9a-fA-F]{8}(?:-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}"),
    "date": (1.0, r"\d{4}[-/]\d\d[-/]\d\d(?:T\d\d)?"),
    "number": (2.0, r"-?\d++(?:\.\d++)?[a-zA-Z]{0,2}"),
    "address": (2.0, r"0x[0-9a-fA-F]{9,}+"),
    "hash": (8.0, r"(?=[a-fA-F]*+\d)[0-9a-fA-F]{7,}+|0x[0-9a-fA-F]++"),
    "version": (4.0, r"v?\d++(?:\.\d++)++[\w.+-]*+"),
    "flag": (4.0, r"--[a-zA-Z][\w-]*+"),
    "path": (8.0, r"[^/]*+/(?:[^/]*+/)*+[^/.]*+\.[\w.-]++|[~.]{0,2}/[^/]++/.++"),
    "folder": (4.0, r"[^/]*+/(?:[^/]++/.*+|[^_\d]*+[_\d].*+)"),
    "file": (6.0, r"[\w.-]+\.(?:py|[jt]sx?|json|ya?ml|toml|md|rst|txt|rs|go|java|rb|[ch]|cpp|sh|cfg|ini|html|css|sql)"),
    "id": (6.0, r"(?=(?:\D*+\d++){3})(?=[^a-zA-Z]*+[a-zA-Z])[\w+-]{8,}+|[A-Z]{2,}+-\d[\d-]*+"),
    "dotted": (3.5, r"[@\w-]{2,}+(?:\.[\w-]++)++"),
    "snake": (4.0, r"(?=_*+[^_])[^\W_]*+_[\w-]*+"),
    "camel": (4.5, r"[A-Z]*+[a-z\d]++[A-Z]\w*+|[A-Z]{2,}+[a-z]{2}\w*+"),
    "code": (2.5, r"[a-zA-Z-]++\d[\w-]*+"),
    "kebab": (1.5, r"\w++(?:-\w++){2,}+"),
    "constant": (2.0, r"[A-Z]{4,}+"),
}
_KIND = re.compile("|".join(f"(?P<{kind}>{pattern})" for kind, (_, pattern) in _KINDS.items()))
_URL_WEIGHT = 3.0
_DEFINED_WEIGHT = 4.0
_CROWD = 10  # words of one kind, from which each counts for less

_URL = re.compile(r"https?://[^\s\"'`<>()\[\]{}\\]+")
_WINDOWS_PATH = re.compile(r"\b[A-Za-z]:\\[\w.\\-]+")
_GUTTER = re.compile(r"\n *+\d++(?:[\t→:]|-(?!\d)| \|)")
_GREP_GUTTER = re.compile(r":(?<=[a-z]:)(?<!localhost:)\d++:")
_ESCAPE = re.compile(r"\\[nrt]|\x1b\[[0-9;]{0,64}m")
_DEFINITION = re.compile(
    r"\n[ \t+]*+(?:(?:export|async|pub) ){0,2}+"
    r"(?:def|class|function|fn|func|const|let|var|struct|type|interface|enum) (\w++) ?[(:=<{]"
)
_WORD_PUNCTUATION = "./@~+-"
_FOREIGN_SIGN = re.compile(r"[^\x00-\x7f](?<!\w)")


def fact_sheet(text: str, known: Callable[[str], bool], max_chars: int) -> str:
    """Return the most important fragile strings that are not `known`, joined by spaces. None is part of another."""
    listed: list[str] = []
    sheet = ""
    for fact in fragile_strings(text)[:_MOST_CANDIDATES]:
        if max_chars - len(sheet) < _SHORTEST_FACT:
            break
        if fact in sheet or known(fact):
            continue
        with_fact = [other for other in listed if other not in fact] + [fact]
        extended = " ".join(with_fact)
        if len(extended) <= max_chars:
            listed = with_fact
            sheet = extended
    return sheet


def fragile_strings(text: str) -> list[str]:
    """Return the distinct strings of `text` that must be copied exactly, the most important first."""
    text = _GREP_GUTTER.sub(" ", _GUTTER.sub("\n", "\n" + text))
    urls = Counter(url.rstrip(".,;:!?") for url in _URL.findall(text))
    scores = {url: _score(_URL_WEIGHT, count) for url, count in urls.most_common(_MOST_URLS)}
    if urls:
        text = _URL.sub(" ", text)
    if ":\\" in text:
        paths = Counter(path.rstrip(".") for path in _WINDOWS_PATH.findall(text))
        scores |= {path: _score(_KINDS["path"][0], count) for path, count in paths.items()}
        text = _WINDOWS_PATH.sub(" ", text)
    defined = set(_DEFINITION.findall(text))
    for kind, words in _by_kind(_counted_words(text, defined)).items():
        weight = _weight(kind, len(words))
        for word, count in words.items():
            if word in defined:
                scores[word] = _score(weight + _DEFINED_WEIGHT, count)
            elif weight:
                scores[word] = _score(weight, count)
    return [fact for fact in sorted(scores, key=scores.__getitem__, reverse=True) if len(fact) <= _LONGEST_FACT]


def words_of(text: str, punctuation: str) -> list[str]:
    """Return the runs of letters, digits, underscores and the given ASCII punctuation.

    Blanking all other bytes and splitting is about three times quicker than a regular expression.
    """
    if not text.isascii():
        text = _FOREIGN_SIGN.sub(" ", text)
    return text.encode().translate(_blanking_table(punctuation)).decode().split()


@cache
def _blanking_table(punctuation: str) -> bytes:
    others = bytes(code for code in range(128) if not chr(code).isalnum() and chr(code) not in f"_{punctuation}")
    return bytes.maketrans(others, b" " * len(others))


def _counted_words(text: str, defined: set[str]) -> dict[str, int]:
    """Count the words of `text` without their punctuation, leaving out those of ordinary prose."""
    if "\\" in text or "\x1b" in text:
        text = _ESCAPE.sub(" ", text)
    words: dict[str, int] = {}
    for raw, count in Counter(words_of(text, _WORD_PUNCTUATION)).items():
        if len(raw) < _SHORTEST_FACT or (raw.isalpha() and raw[1:].islower() and raw not in defined):
            continue
        word = raw.rstrip(".-+").lstrip("+@").removeprefix("self.").removeprefix("this.")
        if "/" not in word:
            word = word.lstrip(".")
        if _SHORTEST_FACT <= len(word) <= _LONGEST_FACT:
            words[word] = words.get(word, 0) + count
    return words


def _by_kind(words: dict[str, int]) -> dict[str | None, dict[str, int]]:
    kinds: dict[str | None, dict[str, int]] = defaultdict(dict)
    for word, count in words.items():
        match = _KIND.fullmatch(word)
        kinds[match.lastgroup if match else None][word] = count
    return kinds


def _weight(kind: str | None, words: int) -> float:
    """Return the weight of one of so many words of a kind. A long listing of paths must not crowd out other kinds."""
    if kind is None:
        return 0.0
    return _KINDS[kind][0] / sqrt(1 + words / _CROWD)


def _score(weight: float, count: int) -> float:
    return weight * (1 + log2(count) / 2)
