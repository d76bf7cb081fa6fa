"""Sends a turn-metadata block that has not changed as a reference to the last full one."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256

from pxcache_core.ledger.records import Pointer

Latest = Mapping[str, tuple[str, Pointer]]  # tag -> its last full block, and where that is


def spans(text: str, tag: str) -> Iterator[str]:
    """The whole blocks with this tag that start a line; one that is only mentioned in a sentence is not metadata."""
    return (text[place] for place in _places(text, tag))


def _places(text: str, tag: str) -> Iterator[slice]:
    opening, closing, at = f"<{tag}>", f"</{tag}>", 0
    while (start := text.find(opening, at)) >= 0:
        at = start + len(opening)
        if start == 0 or text[start - 1] == "\n":
            if (close := text.find(closing, at)) < 0:
                return
            at = close + len(closing)
            yield slice(start, at)


def shorten(text: str, tags: Iterable[str], latest: Latest) -> tuple[str, tuple[Pointer, ...]] | None:
    pointers = []
    for tag in tags:
        place = next(_places(text, tag), None)
        if place and tag in latest and latest[tag][0] == (block := text[place]):
            sha = sha256(block.encode()).hexdigest()[:16]
            reference = f'<{tag.upper()}_REF sha="{sha}" original_chars="{len(block)}" />'
            if len(reference) < len(block):
                text = text[: place.start] + reference + text[place.stop :]
                pointers.append(latest[tag][1])
    return (text, tuple(pointers)) if pointers else None
