"""Drops articles, fillers and politeness from English and Portuguese prose. Whatever is in doubt stays."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class _Language:
    markers: frozenset[str]
    """Common words that the other language lacks."""
    droppable: re.Pattern[str]
    """A word and the space after it, only where another word follows."""
    keeps_after: frozenset[str]
    """After one of these, a droppable word carries meaning: "not simply", "plan a", "não o use"."""


def _set(words: str) -> frozenset[str]:
    return frozenset(words.split())


_ENGLISH = _Language(
    markers=_set("the and of to is are that with this you it be not in on please if when"),
    droppable=re.compile(
        r"(?<![^ ])(?:"
        r"[Tt]he (?!(?:few|little|most|least|number|more|less)\b)"
        # "a few" is not "few", and "a" before a verb or a conjunction is somebody's variable.
        r"|(?:an?|An?) (?!(?:few|little|lot|bit|number|second|minute|hour|day|week|month|year|time"
        r"|and|or|is|was|has|to|in|of|by|as|if|with|from|for|then|must|should|can|will|equals|[a-z])\b)"
        r"|(?:[Pp]lease|[Kk]indly|[Bb]asically|[Aa]ctually|[Rr]eally|[Ss]imply|[Oo]bviously),? "
        r")(?=[^\W\d_])"
    ),
    keeps_after=_set(
        "not never no cannot to more most very quite half per once twice times "
        "plan option variable column drive type class part letter step case"
    ),
)
_PORTUGUESE = _Language(
    markers=_set("de da que não para com uma um em é são os dos das na por você se favor ao"),
    droppable=re.compile(
        r"(?<![^ ])(?:"
        # "a" is also a preposition and "um" a number, so they stay. Before an infinitive, "o" is a pronoun.
        r"(?:[Oo]s?|[Aa]s) (?!(?:que|quê|qual|quais|de|do|da|mais|menos|mesm[oa]s?|\w{1,30}[aei]r|e|ou|é)\b)"
        r"|(?:[Pp]or favor|[Pp]or gentileza|[Bb]asicamente|[Rr]ealmente|[Ss]implesmente|[Oo]bviamente),? "
        r")(?=[^\W\d_])"
    ),
    keeps_after=_set(
        "não nunca nem jamais sem que quem se eu tu ele ela você nós eles elas vocês ninguém alguém "
        "já sempre também só ainda quando onde como todo todos todas"
    ),
)

_FENCE = re.compile(r"\s*+(?:[-*+] |\d++\. )?(`{3,}+|~{3,}+)")
# Indented, quoted or numbered lines, diffs, prompts, tables, aligned columns, and the punctuation of code.
_NOT_PROSE = re.compile(
    r"^(?: {4}|[-+]\S| ?\s*+[>$@+])|[|\t→{}=│]|\S {3}|\w[(\[]|;\s*+$|//|^\s*+(?:import|from) "
    r"|^\s*+(?:#|/\*|-- |(?:- )?[a-z_][\w.-]*+: |\d++: )|^ \* "  # comments, YAML keys and `12: ` gutters
)
_QUOTES = {"`": "`", "``": "``", '"': '"', "“": "”", "«": "»", "'": "'", "\u2018": "\u2019"}
_QUOTE_MARK = re.compile(r"``?|[\"“”«»\u2018]|(?<!\w)['\u2019]|['\u2019](?!\w)")
_LETTERS = re.compile(r"[^\W\d_]+")
_LOOK_BACK = 16


def terse(text: str) -> str:
    """Return `text` without the words that a reader can do without. Code, tables and quotations stay as they are."""
    lines = []
    fence = ""  # that opened the block of code that the line is in
    closer = ""
    for line in text.split("\n"):
        mark = _FENCE.match(line)
        if fence:
            if mark and mark[1].startswith(fence) and not line[mark.end() :].strip():
                fence = ""
        elif mark:
            fence = mark[1]
        elif not line.strip():
            closer = ""
        else:
            line, closer = _shorten_line(line, closer)
        lines.append(line)
    return "\n".join(lines)


def _shorten_line(line: str, closer: str) -> tuple[str, str]:
    """Return the shortened line and the next line's `closer`: the mark that will end a quotation that is still open."""
    language = _language(line)
    pieces = []
    start = 0
    for mark in _QUOTE_MARK.finditer(line):
        if closer and mark[0] == closer:
            pieces.append(line[start : mark.end()])
            start = mark.end()
            closer = ""
        elif not closer and mark[0] in _QUOTES:
            pieces.append(_shorten(line[start : mark.start()], language))
            start = mark.start()
            closer = _QUOTES[mark[0]]
    rest = line[start:]
    if not closer:
        rest = _shorten(rest, language)
    pieces.append(rest)
    return "".join(pieces), closer


def _language(line: str) -> _Language | None:
    """Return the language of a line of prose, or None if it is no prose or its language is in doubt."""
    if _NOT_PROSE.search(line):
        return None
    words = set(_LETTERS.findall(line.lower()))
    english = len(words & _ENGLISH.markers)
    portuguese = len(words & _PORTUGUESE.markers)
    if english > portuguese:
        return _ENGLISH
    if portuguese > english:
        return _PORTUGUESE
    return None


def _shorten(prose: str, language: _Language | None) -> str:
    if language is None:
        return prose

    def replacement(match: re.Match[str]) -> str:
        before = prose[max(match.start() - _LOOK_BACK, 0) : match.start()].lower().split()
        previous = before[-1] if before else "."
        is_name = match[0][0].isupper() and previous[-1] not in ".!?:-*#"  # "Plan A works", "in The Hague"
        negated = previous.endswith(("n't", "n\u2019t"))
        if is_name or negated or previous in language.keeps_after:
            return match[0]
        return ""

    return language.droppable.sub(replacement, prose)
