"""The comparison of two requests, as plain text."""

from collections.abc import Iterator
from itertools import groupby

from msgspec import structs

from pxcache_addon.reporting.plain_text import Row, excerpt_rows, filled, page, section
from pxcache_addon.reporting.summary import place
from pxcache_core.diagnostics.diff import Diff, Match, Pair

_SHORTEST_FOLD = 4


def diff_text(found: Diff, *, show_text: bool = False, every_pair: bool = False) -> str:
    """Format a diff, folding runs of identical pairs unless `every_pair`."""
    rows = filled(
        settings_changed=", ".join(found.settings),
        **{f"tools_{change}": ", ".join(names) for change, names in structs.asdict(found.tools).items()},
        drifting=", ".join(found.drifting),
        pairs=", ".join(f"{found.counts[match]} {match}" for match in Match if found.counts.get(match)) or "none",
        first_break=place(found.first_break) if found.first_break else "",
    )
    rows += excerpt_rows(found.excerpt if show_text else None, "A", "B")
    verdict = "Intact: B keeps A's prefix" if found.intact else "Break: B cannot read all of A's prefix from the cache"
    return page(section(verdict, rows), section("Signature", _signature(found, every_pair)))


def _signature(found: Diff, every_pair: bool) -> Iterator[Row]:
    broken = (found.first_break.section, found.first_break.index) if found.first_break else None
    if found.signature:
        yield "", "place", "A", "B", "match"
    for (part, match), group in groupby(found.signature, key=lambda pair: (pair.section, pair.match)):
        run = list(group)
        if match is Match.IDENTICAL and len(run) >= _SHORTEST_FOLD and not every_pair:
            yield "", f"{part}[{run[0].index}-{run[-1].index}]", f"({len(run)} pairs)", "", match
        else:
            yield from ((">" * ((part, pair.index) == broken), *_pair(pair)) for pair in run)


def _pair(pair: Pair) -> Row:
    return f"{pair.section}[{pair.index}]", pair.a or "-", pair.b or "-", pair.match
