"""Lists the lines in which a client's request body and the sent one differ, as text for mitmweb and mitmproxy."""

import json
import re
import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from pxcache_addon.reporting.escaping import escape_control, escape_control_lines
from pxcache_addon.reporting.numbers import counted
from pxcache_addon.web.highlight import TIME_LIMIT_S, align

_CONTEXT_LINES = 2
_SHORT_CHARS = 40  # a longer text starts on a line of its own, so that it reads the same under another key
_BASE64 = re.compile(r"(data:[\w/+.-]+;base64,)?[A-Za-z0-9+/]{1000,}=*")


class _Line(NamedTuple):
    place: str  # of its value in the body, such as `messages[4].content[0].text`
    text: str


def changed_lines(client: Any, sent: Any) -> str:
    """Compare two parsed bodies. Each change comes under its place, between a few of the lines around it."""
    lines = list(_compared(list(_lines(client, "", "")), list(_lines(sent, "", ""))))
    changed = [at for at, (sign, _) in enumerate(lines) if sign != " "]
    shown: list[str] = []
    done = 0
    for at in changed:
        start = max(at - _CONTEXT_LINES, done)
        if start > done or not shown:
            shown += ["", f"@@ {lines[at][1].place}"]
        done = at + _CONTEXT_LINES + 1
        shown += [f"{sign} {line.text}" for sign, line in lines[start:done]]
    return escape_control_lines("\n".join(shown))


def _compared(old: list[_Line], new: list[_Line]) -> Iterator[tuple[str, _Line]]:
    """Yield the lines of both bodies, with "-" if only the first has one, and with "+" if only the second has."""
    old_lines = iter(old)
    new_lines = iter(new)
    old_texts, new_texts = ([f"{line.text}\n" for line in lines] for lines in (old, new))
    for removed, added in align(old_texts, new_texts, time.time() + TIME_LIMIT_S):
        was = list(islice(old_lines, removed.count("\n")))
        now = list(islice(new_lines, added.count("\n")))
        if removed == added:
            yield from ((" ", line) for line in was)
        else:
            yield from (("-", line) for line in was)
            yield from (("+", line) for line in now)


def _lines(value: Any, place: str, key: str) -> Iterator[_Line]:
    """Lay a JSON value out without indentation or indexes, which would differ wherever something was put in."""
    if isinstance(value, dict) and value:
        if key:
            yield _Line(place, f"{key}:")
        for name, member in value.items():
            yield from _lines(member, f"{place}.{name}".removeprefix("."), escape_control(name))
    elif isinstance(value, list) and value:
        yield _Line(place, f"{key}:")
        for index, member in enumerate(value):
            yield from _lines(member, f"{place}[{index}]", "")
    elif isinstance(value, str) and _BASE64.fullmatch(value):
        yield _Line(place, f"{key}: ({counted(len(value), 'character')} of base64)")
    elif isinstance(value, str) and len(value) > _SHORT_CHARS:
        yield _Line(place, f"{key}:")
        yield from (_Line(place, line) for line in value.split("\n"))
    else:
        yield _Line(place, f"{key}: {json.dumps(value, ensure_ascii=False)}".removeprefix(": "))
