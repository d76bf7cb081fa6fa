"""The comparison of two requests, as tables."""

import re
from collections.abc import Iterator
from itertools import groupby

from pxcache_addon.reporting.escaping import escape_control
from pxcache_addon.reporting.summary import place
from pxcache_addon.reporting.table import Row, Styled, Table, labelled
from pxcache_core.diagnostics.diff import Break, Diff, Excerpt, Match, Pair

_SHORTEST_FOLD = 4
_CHARS_BEFORE_BREAK = 30
_OPENING_SPACES = re.compile(r"\A +")
_OUTER_SPACES = re.compile(r" {2,}|(?<!\S) | (?!\S)")
_INTACT = Styled("Intact: B keeps A's prefix", "bold green")
_BROKEN = Styled("Break: B cannot read all of A's prefix from the cache", "bold red")


def diff_tables(found: Diff, *, show_text: bool = False, every_pair: bool = False) -> list[Table]:
    """Return the verdict and the pairs of a diff. Runs of identical pairs share a row unless `every_pair`."""
    counts = ", ".join(f"{found.counts[match]} {match}" for match in Match if found.counts.get(match))
    rows = labelled(
        settings_changed=", ".join(found.settings),
        tools_added=", ".join(found.tools.added),
        tools_removed=", ".join(found.tools.removed),
        tools_changed=", ".join(found.tools.changed),
        tools_moved=", ".join(found.tools.moved),
        parts_that_changed=", ".join(found.drifting),
        pairs=counts or "none",
    )
    if found.first_break:
        rows.append(("first break", place(found.first_break)))
    if show_text:
        rows += excerpt_rows(found.excerpt, "A", "B")
    return [
        Table(_INTACT if found.intact else _BROKEN, rows, note="A is the earlier request, and B the later one."),
        Table(
            "The requests side by side, as role:characters",
            list(_pair_rows(found, every_pair)),
            ("", "place", "A", "B", "match"),
            right=(),
        ),
    ]


def excerpt_rows(excerpt: Excerpt | None, earlier_label: str, later_label: str) -> list[Row]:
    """Return both texts around a cache break, aligned over a caret."""
    if excerpt is None:
        return []
    before = escape_control(excerpt.before)[-_CHARS_BEFORE_BREAK:]
    earlier, later = (_OPENING_SPACES.sub(_as_dots, text) for text in (excerpt.a, excerpt.b))
    return [(earlier_label, before + earlier), (later_label, before + later), ("", " " * len(before) + "^")]


def with_visible_space(text: str) -> str:
    """Return text with a sign for each line break, tab and space, except for single spaces between words."""
    return _OUTER_SPACES.sub(_as_dots, text).replace("\t", "→").replace("\n", "↵\n")


def _as_dots(spaces: re.Match[str]) -> str:
    return "·" * len(spaces[0])


def _pair_rows(found: Diff, every_pair: bool) -> Iterator[Row]:
    for (section, match), group in groupby(found.signature, key=lambda pair: (pair.section, pair.match)):
        run = list(group)
        if match is Match.IDENTICAL and len(run) >= _SHORTEST_FOLD and not every_pair:
            yield "", f"{section}[{run[0].index}-{run[-1].index}]", f"({len(run)} pairs)", "", match
        else:
            yield from (_pair_row(pair, found.first_break) for pair in run)


def _pair_row(pair: Pair, first_break: Break | None) -> Row:
    pointer = ">" if pair.holds(first_break) else ""
    return pointer, f"{pair.section}[{pair.index}]", pair.a or "-", pair.b or "-", pair.match
