"""Lays out headings and aligned rows as plain text, for the terminal and for mitmproxy's views alike."""

from collections.abc import Collection, Iterable, Sequence

from pxcache_addon.inert import inert
from pxcache_core.diagnose.diff import Excerpt

Row = Sequence[str]

_GAP = "  "


def section(title: str, rows: Iterable[Row], right: Collection[int] = ()) -> str:
    """A title over indented rows, with the columns numbered in `right` set flush right. Empty if there is no row."""
    cells = [[inert(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        # A row's last cell may run on past its column.
        for column, cell in enumerate(row if len(row) - 1 in right else row[:-1]):
            widths[column] = max(widths.get(column, 0), len(cell))
    lines = [
        _GAP.join((cell.rjust if at in right else cell.ljust)(widths.get(at, 0)) for at, cell in enumerate(row))
        for row in cells
    ]
    return "\n".join([inert(title), *(f"{_GAP}{line}".rstrip() for line in lines)]) if lines else ""


def filled(**fields: str) -> list[Row]:
    """A labelled row for each field that has a value."""
    return [(label.replace("_", " "), value) for label, value in fields.items() if value]


def page(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))


def excerpt_rows(excerpt: Excerpt | None, earlier: str, later: str) -> list[Row]:
    """The text around a break, in two rows that line up, over a caret at the break."""
    if excerpt is None:
        return []
    before = inert(excerpt.before)[-30:]
    return [(earlier, before + excerpt.a), (later, before + excerpt.b), ("", " " * len(before) + "^")]
