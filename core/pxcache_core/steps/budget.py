"""Cuts the middle out of a long result, in the way that suits its content, and says exactly what is missing."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from hashlib import sha256
from typing import Any

from pxcache_core.content import Bucket, bucket_of, exit_status
from pxcache_core.jsonio import Unreadable, as_text, parse
from pxcache_core.prompt import SIGNATURE, Block
from pxcache_core.tools import Use

_ERROR_LINE = re.compile(r"error|exception|traceback|fatal|panic|fail|denied|segmentation|assert|^E {2}|✗|✘")
_WARNING_LINE = re.compile(r"warn|deprecat")
_LONGEST_KEPT_LINE = 400
_GAP_NOTE_CHARS = 45
_LEAST_GAIN = 500
_DEEPEST = 20
_SMALLEST_SHARE = 200


@dataclass(frozen=True)
class Budget:
    total: int
    head: int
    tail: int


def cut(output: str, block: Block, use: Use, budget: Budget) -> str | None:
    """`output` within about `budget.total` characters, or None where that would gain too little."""
    status = exit_status(block.text)
    facts = f"{len(block.text):,} characters, SHA-256 {sha256(block.text.encode()).hexdigest()}"
    header = (
        f"{SIGNATURE}: the user's local proxy left part of this result out of view; the source is intact. "
        f"{use.label}, {'' if status is None else f'exit status {status}, '}{facts}]"
    )
    if (value := _structured(output)) is not None:
        text = as_text({"pxcache": header, "result": _prune(value, budget.head + budget.tail, 0)})
    else:
        text = f"{header}\n{_cut_lines(output, budget)}"
    return text if len(text) + _LEAST_GAIN <= len(output) else None


def _structured(output: str) -> Any:
    if not output.lstrip().startswith(("{", "[")):
        return None
    try:
        return parse(output.encode()).value
    except Unreadable:
        return None


def _cut_lines(output: str, budget: Budget) -> str:
    lines = output.split("\n")
    first = _fitting(map(len, lines), budget.head)
    last = max(len(lines) - _fitting(map(len, reversed(lines)), budget.tail), first)
    room = budget.total - budget.head - budget.tail - _LEAST_GAIN
    patterns = [_ERROR_LINE, _WARNING_LINE] if bucket_of(output) is Bucket.LOG else [_ERROR_LINE]
    notable: set[int] = set()
    dropped = 0
    for pattern in patterns:
        seen = set()
        for at in range(first, last):
            line = lines[at][:_LONGEST_KEPT_LINE]
            if at not in notable and line not in seen and (pattern.search(line.lower()) or pattern.match(line)):
                seen.add(line)
                room -= len(line) + _GAP_NOTE_CHARS
                if room >= 0:
                    notable.add(at)
                dropped += room < 0
    kept = {at: _clipped(lines[at], _LONGEST_KEPT_LINE, 0) for at in notable}
    # A line that alone is longer than the budget is the one case in which a line is cut.
    if first < last and len(lines[first]) > budget.head:
        kept[first] = _clipped(lines[first], budget.head, budget.tail if first == last - 1 else 0)
    if first < last - 1 and len(lines[last - 1]) > budget.tail:
        kept[last - 1] = _clipped(lines[last - 1], 0, budget.tail)
    pieces, done = lines[:first], first
    for at in [*sorted(kept), last]:
        if at > done:
            more = f", {dropped} more error or warning lines among those left out" if dropped and at == last else ""
            pieces.append(f"{SIGNATURE}: lines {done + 1}-{at} left out{more}]")
        pieces += [kept[at]] if at in kept else []
        done = at + 1
    return "\n".join(pieces + lines[last:])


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
        return _clipped(value, room // 2, room // 2)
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
    first = last = len(members)
    if sum(clipped) > room:
        first = max(_fitting(clipped, room // 2), 1)
        last = max(len(members) - max(_fitting(reversed(clipped), room // 2), 1), first)
    kept = [(key, _prune(member, share, depth + 1)) for key, member in members[:first] + members[last:]]
    if last > first:
        kept.insert(first, ("pxcache", f"{SIGNATURE}: entries {first + 1}-{last} of {len(members)} left out]"))
    return dict(kept) if isinstance(value, dict) else [member for _, member in kept]


def _fair_share(sizes: list[int], room: int) -> int:
    """The most that any one member may take, if the small ones are kept whole."""
    for taken, size in enumerate(sorted(sizes)):
        if size * (len(sizes) - taken) > room:
            return room // (len(sizes) - taken)
        room -= size
    return max(sizes)
