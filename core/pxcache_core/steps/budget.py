"""Cuts the middle out of a long result, in the way that suits its content, and says exactly what is missing."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from pxcache_core.content import Bucket, bucket_of, exit_status
from pxcache_core.jsonio import Unreadable, as_text, parse, try_parse
from pxcache_core.prompt import SIGNATURE, Block
from pxcache_core.tools import Use
from pxcache_core.typeset.cells import without_colours

_LEFT_OUT = SIGNATURE + ": the user's local proxy left part of this result out of view; the source is intact. {}]"
_ONLY_SPACING = SIGNATURE + ": the user's local proxy took the spacing out of this JSON; every value is here. {}]"

# In the order of their claim to the room: a hundred passing `test_errors` must not crowd out the one that failed.
_FAILURE = re.compile(
    r"\b(?:ERROR|FAILED|FAIL|FATAL|Traceback|panicked)\b|(?:[Ee]rror|Exception|fatal|panic)(?::|\[| TS\d)"
    r"|^E {2}|^not ok|ERR!|✗|✘"
)
_TROUBLE = re.compile(r"error|exception|traceback|fatal|panic|fail|denied|segmentation|assert", re.IGNORECASE)
_WARNING = re.compile(r"warn|deprecat", re.IGNORECASE)
_FAILED_RECORD = re.compile(r'"(?:failed|failure|error|fatal)"(?:[,}]|:(?:true|"[^"]|\{"))', re.IGNORECASE)
_LONGEST_KEPT_LINE = 400
_BEFORE_FAILURE = 60  # room for a file and a line number
_GAP_NOTE_CHARS = 45
_LEAST_GAIN = 500
_DEEPEST = 20
_SMALLEST_SHARE = 200
_ROOM_FOR_LINES = 2000


@dataclass(frozen=True)
class Budget:
    total: int
    head: int
    tail: int


def cut(output: str, block: Block, use: Use, budget: Budget) -> str | None:
    """`output` within about `budget.total` characters, or None where that would gain too little."""
    status = exit_status(block.text)
    facts = f"{len(block.text):,} characters, SHA-256 {sha256(block.text.encode()).hexdigest()}"
    subject = f"{use.label}, {'' if status is None else f'exit status {status}, '}{facts}"
    shortened = _cut_json if _is_json(output) else _cut_text
    text = shortened(output, subject, budget)
    return text if len(text) + _LEAST_GAIN <= len(output) else None


def _is_json(output: str) -> bool:
    return output.lstrip("\ufeff \t\r\n").startswith(("{", "[", '"')) and try_parse(output) is not None


def _cut_json(output: str, subject: str, budget: Budget) -> str:
    try:
        document = parse(output.encode())
        kept = _prune(document.value, budget.head + budget.tail, 0)
        header = (_ONLY_SPACING if kept == document.value else _LEFT_OUT).format(subject)
        return document.encode({"pxcache": header, "result": kept}).decode()
    except Unreadable:  # JSON that cannot be written back exactly is left whole
        return output


def _cut_text(output: str, subject: str, budget: Budget) -> str:
    return f"{_LEFT_OUT.format(subject)}\n{_cut_lines(output, budget)}"


def _cut_lines(output: str, budget: Budget) -> str:
    lines = output.split("\n")
    first = _fitting(map(len, lines), budget.head)
    last = max(len(lines) - _fitting(map(len, reversed(lines)), budget.tail), first)
    patterns = [_FAILURE, _TROUBLE, _WARNING] if bucket_of(output) is Bucket.LOG else [_FAILURE, _TROUBLE]
    notable = _notable(lines, range(first, last), patterns)
    room = budget.total - budget.head - budget.tail - _LEAST_GAIN
    fitting = _fitting((min(len(lines[at]), _LONGEST_KEPT_LINE) + _GAP_NOTE_CHARS for at in notable), room)
    kept = {at: _excerpt(lines[at]) for at in notable[:fitting]}
    # A line that alone is longer than its end's share is cut, to what the whole lines have left of that share.
    head = budget.head - sum(len(line) + 1 for line in lines[:first])
    tail = budget.tail - sum(len(line) + 1 for line in lines[last:])
    if first < last and len(lines[first]) > budget.head:
        kept[first] = _clipped(lines[first], head, tail if first == last - 1 else 0)
    if first < last - 1 and len(lines[last - 1]) > budget.tail:
        kept[last - 1] = _clipped(lines[last - 1], 0, tail)
    dropped = sum(at not in kept for at in notable)
    more = f", {dropped} more error or warning lines among those left out" if dropped else ""
    pieces = lines[:first]
    for gap, at in _gaps(first, kept, last):
        if gap:
            pieces.append(f"{SIGNATURE}: lines {gap.start + 1}-{gap.stop} left out{more}]")
            more = ""
        pieces += [kept[at]] if at in kept else []
    return "\n".join(pieces + lines[last:])


def _notable(lines: list[str], middle: range, patterns: Sequence[re.Pattern[str]]) -> list[int]:
    """Where each distinct line that matches first stands, by the order of the patterns."""
    places: dict[str, int] = {}
    for at in middle:
        places.setdefault(without_colours(_excerpt(lines[at])), at)
    return list(dict.fromkeys(at for pattern in patterns for line, at in places.items() if pattern.search(line)))


def _excerpt(line: str) -> str:
    """The start of a long line, and its failure too if that comes later, as after a compiler's many flags."""
    failure = _FAILURE.search(line) if len(line) > _LONGEST_KEPT_LINE else None
    if failure is None or failure.end() <= _LONGEST_KEPT_LINE:
        return _clipped(line, _LONGEST_KEPT_LINE, 0)
    half = _LONGEST_KEPT_LINE // 2
    start = failure.start() - _BEFORE_FAILURE
    return _clipped(line[:start], half - _BEFORE_FAILURE, 0) + _clipped(line[start:], half, 0)


def _gaps(start: int, kept: Iterable[int], stop: int) -> Iterator[tuple[range, int]]:
    """Each kept place, and last `stop`, with the places left out just before it."""
    for at in [*sorted(kept), stop]:
        yield range(start, at), at
        start = at + 1


def _fitting(sizes: Iterable[int], room: int) -> int:
    """How many of the first items fit, each with a separator."""
    count = 0
    for size in sizes:
        room -= size + 1
        if room < 0:
            break
        count += 1
    return count


def _clipped(text: str, head: int, tail: int) -> str:
    missing = len(text) - head - tail
    if missing <= _GAP_NOTE_CHARS:
        return text
    return f"{text[:head]}{SIGNATURE}: {missing:,} characters left out]{text[len(text) - tail :]}"


def _prune(value: Any, room: int, depth: int) -> Any:
    """A JSON value of about `room` characters, with a note in each place from which something was taken."""
    if isinstance(value, str):
        is_output = len(value) > room >= _ROOM_FOR_LINES and "\n" in value
        return (
            _cut_lines(value, Budget(room, room // 3, room // 3))
            if is_output
            else _clipped(value, room // 2, room // 2)
        )
    if not isinstance(value, dict | list):
        return value
    members = list(value.items()) if isinstance(value, dict) else list(enumerate(value))
    sizes = [len(as_text(member)) + (len(key) + 3 if isinstance(key, str) else 0) for key, member in members]
    if sum(sizes) <= room:
        return value
    if depth >= _DEEPEST:
        return f"{SIGNATURE}: {sum(sizes):,} characters left out]"
    share = _fair_share(sizes, room)
    if isinstance(value, list) and len(members) > 2:
        share = room // 2  # a few whole records say more than a shred of each
    share = max(share, _SMALLEST_SHARE)
    clipped = [min(size, share) for size in sizes]
    places = range(len(members)) if sum(clipped) <= room else _chosen(members, clipped, room)
    kept: list[tuple[Any, Any]] = []
    for gap, at in _gaps(0, places, len(members)):
        if gap:
            entries = f"entries {gap.start + 1}-{gap.stop} of {len(members)}"
            kept.append((f"pxcache: {entries}", f"{SIGNATURE}: {entries} left out]"))
        kept += [(key, _prune(member, share, depth + 1)) for key, member in members[at : at + 1]]
    return dict(kept) if isinstance(value, dict) else [member for _, member in kept]


def _chosen(members: list[tuple[Any, Any]], sizes: list[int], room: int) -> set[int]:
    """Records that report a failure, in up to half of the room, and as many of the first and last as then fit."""
    failed = [at for at, (_, member) in enumerate(members) if _FAILED_RECORD.search(as_text(member))]
    failed = failed[: _fitting((sizes[at] + _GAP_NOTE_CHARS for at in failed), room // 2)]
    end = (room - sum(sizes[at] + _GAP_NOTE_CHARS for at in failed)) // 2
    first, last = max(_fitting(sizes, end), 1), max(_fitting(reversed(sizes), end), 1)
    return {*range(first), *failed, *range(len(sizes) - last, len(sizes))}


def _fair_share(sizes: list[int], room: int) -> int:
    """The most that any one member may take, if the small ones are kept whole."""
    for taken, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - taken) > room:
            return room // (len(sizes) - taken)
        room -= size
    return max(sizes)
