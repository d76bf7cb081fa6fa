"""Lays out headings and aligned rows as plain text, for the terminal and for mitmproxy's views alike."""

from collections.abc import Collection, Iterable, Sequence

from pxcache_addon.reporting.escaping import escape_control
from pxcache_core.diagnostics.diff import Excerpt

Row = Sequence[str]

_GAP = "  "


def section(title: str, rows: Iterable[Row], right: Collection[int] = ()) -> str:
    """Format a title over indented rows, right-aligning the columns in `right`; "" without rows."""
    cells = [[escape_control(cell) for cell in row] for row in rows]
    widths: dict[int, int] = {}
    for row in cells:
        # A row's last cell may run on past its column.
        for column, cell in enumerate(row if len(row) - 1 in right else row[:-1]):
            widths[column] = max(widths.get(column, 0), len(cell))
    lines = [
        _GAP.join((cell.rjust if at in right else cell.ljust)(widths.get(at, 0)) for at, cell in enumerate(row))
        for row in cells
    ]
    return "\n".join([escape_control(title), *(f"{_GAP}{line}".rstrip() for line in lines)]) if lines else ""


def filled(**fields: str) -> list[Row]:
    """Return a labelled row for each non-empty field."""
    return [(label.replace("_", " "), value) for label, value in fields.items() if value]


def page(*sections: str) -> str:
    return "\n\n".join(filter(None, sections))


def excerpt_rows(excerpt: Excerpt | None, earlier: str, later: str) -> list[Row]:
    """Return both texts around a cache break, aligned over a caret."""
    if excerpt is None:
        return []
    before = escape_control(excerpt.before)[-30:]
    return [(earlier, before + excerpt.a), (later, before + excerpt.b), ("", " " * len(before) + "^")]
