"""The table that every command and page shows, and its rendering as text.

The macro `table` in `templates/table.html` renders the same value as HTML. Both renderers escape every cell, so a
cell may hold any text from a prompt, a file or a provider.
"""

import textwrap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from pxcache_addon.reporting.escaping import escape_control

_GAP = "  "
_RULE = "\N{BOX DRAWINGS LIGHT HORIZONTAL}"
_NARROWEST_WRAP = 20
_NARROWEST_COLUMN = 30  # of wrapped words; with less room, they go under their row
_DEEPEST_INDENT = 24  # at which that would gain no room
_HANGING_INDENT = 6


@dataclass(slots=True)
class Styled:
    """Text with a style for terminals: "bold", "dim", a colour's name, or several of them with spaces between."""

    text: str
    style: str

    def __str__(self) -> str:
        return self.text


Cell = str | Styled
Row = Sequence[Cell]
Painter = Callable[[str, str], str]  # takes text and a style, and returns the text in that style


@dataclass(frozen=True)
class Table:
    """Rows of cells under a title. Without headings, it is a list of labelled values."""

    title: Cell
    rows: Sequence[Row]
    headings: Sequence[str] = ()
    # The columns that hold figures and are aligned right. By default: all but the first if there are headings.
    right: Collection[int] | None = None
    note: str = ""  # a sentence under the rows
    bars: Sequence[Mapping[str, float]] = ()  # for each row, the dollars in each part of a bar; only HTML draws them

    def is_right(self, column: int) -> bool:
        """Return whether a column is aligned right."""
        if self.right is None:
            return bool(self.headings) and column > 0
        return column in self.right

    @property
    def longest_bar(self) -> float:
        return max((sum(bar.values()) for bar in self.bars), default=0)


def gain(text: str, amount: float | None) -> Cell:
    """Return `text` in green if `amount` is a saving, and in red if it is a loss."""
    if not amount:
        return text
    return Styled(text, "green" if amount > 0 else "red")


def labelled(**values: str) -> list[Row]:
    """Return a row for each value that is not empty, with its keyword as the label."""
    return [(label.replace("_", " "), value) for label, value in values.items() if value]


def _unpainted(text: str, style: str) -> str:
    return text


def as_text(tables: Iterable[Table], paint: Painter = _unpainted, width: int | None = None) -> str:
    """Render tables as text, with an empty line between them. A table without rows is left out.

    If `width` is given, words in the last column are wrapped to fit it. No cell is ever cut short.
    """
    return "\n\n".join("\n".join(_lines(table, paint, width)) for table in tables if table.rows)


def _lines(table: Table, paint: Painter, width: int | None) -> list[str]:
    rows = [[_escaped(cell) for cell in row] for row in table.rows]
    if table.headings:
        rows.insert(0, [_escaped(heading, "dim") for heading in table.headings])
    widths = _column_widths(table, rows)
    title = _escaped(table.title, "bold")
    lines = [paint(title.text, title.style)]
    lines += [_line(table, row, widths, paint, width) for row in rows]
    if table.headings:
        lines.insert(2, _rule(table, rows[0], widths, paint))
    if table.note:
        lines.append(wrapped(escape_control(table.note), 0, width))
    return lines


def _escaped(cell: Cell, default_style: str = "") -> Styled:
    if isinstance(cell, Styled):
        return Styled(escape_control(cell.text), cell.style)
    return Styled(escape_control(cell), default_style)


def _width_on_screen(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len  # most output is ASCII, and need not wait for rich to load

    return cell_len(text)


def _runs_on(table: Table, row: Sequence[Styled], column: int) -> bool:
    """Return whether a cell holds words and ends its row, so that it may be wider than its column."""
    return column == len(row) - 1 and not table.is_right(column)


def _column_widths(table: Table, rows: Iterable[Sequence[Styled]]) -> dict[int, int]:
    widths: dict[int, int] = {}
    for row in rows:
        for column, cell in enumerate(row):
            if not _runs_on(table, row, column):
                widths[column] = max(widths.get(column, 0), _width_on_screen(cell.text))
    return widths


def _line(table: Table, row: Sequence[Styled], widths: Mapping[int, int], paint: Painter, width: int | None) -> str:
    line = ""
    indent = len(_GAP)
    for column, cell in enumerate(row):
        line += _GAP
        if _runs_on(table, row, column):
            if width and indent > _DEEPEST_INDENT and width - indent < min(len(cell.text), _NARROWEST_COLUMN):
                indent = _HANGING_INDENT
                line = f"{line.rstrip()}\n{' ' * indent}"
            line += paint(wrapped(cell.text, indent, width), cell.style)
            break
        padding = " " * (widths[column] - _width_on_screen(cell.text))
        if table.is_right(column):
            line += padding + paint(cell.text, cell.style)
        else:
            line += paint(cell.text, cell.style) + padding
        indent += widths[column] + len(_GAP)
    return line.rstrip()


def _rule(table: Table, headings: Sequence[Styled], widths: Mapping[int, int], paint: Painter) -> str:
    """Return the line under the headings."""
    length = _width_on_screen(_line(table, headings, widths, _unpainted, None)) - len(_GAP)
    return _GAP + paint(_RULE * length, "dim")


def wrapped(text: str, indent: int, width: int | None) -> str:
    """Break text that starts at column `indent` between its words, and indent the further lines as far."""
    if width is None or width - indent < _NARROWEST_WRAP:
        return text
    lines = textwrap.wrap(text, width - indent, break_long_words=False, break_on_hyphens=False)
    return ("\n" + " " * indent).join(lines)
