"""Sends a turn-metadata block that has not changed as a reference to the last full one."""

from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256

from pxcache_core.ledger.records import Pointer

Latest = Mapping[str, tuple[str, Pointer]]  # tag -> its last full block, and where that is


def spans(text: str, tag: str) -> Iterator[str]:
    """The whole blocks with this tag that start a line; one that is only mentioned in a sentence is not metadata."""
    end = 0
    while (start := text.find(f"<{tag}>", end)) >= 0 and (close := text.find(f"</{tag}>", start)) >= 0:
        end = close + len(f"</{tag}>")
        if start == 0 or text[start - 1] == "\n":
            yield text[start:end]


def shorten(text: str, tags: Iterable[str], latest: Latest) -> tuple[str, tuple[Pointer, ...]] | None:
    pointers = []
    for tag in tags:
        block = next(spans(text, tag), None)
        if block and tag in latest and latest[tag][0] == block:
            sha = sha256(block.encode()).hexdigest()[:16]
            reference = f'<{tag.upper()}_REF sha="{sha}" original_chars="{len(block)}" />'
            if len(reference) < len(block):
                text = text.replace(block, reference, 1)
                pointers.append(latest[tag][1])
    return (text, tuple(pointers)) if pointers else None
