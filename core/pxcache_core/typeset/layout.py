"""Works out where every cell goes and how large each page is, without drawing anything."""

from collections import Counter
from dataclasses import dataclass
from math import ceil

from pxcache_core.rendering.cells import COVERED, FILLER, FOUR_SPACES, NEWLINE, TAB
from pxcache_core.typeset.spelling import to_cells
from pxcache_core.typeset.style import FALLBACK_SIZE, GUTTER, MARGIN, NARROWEST_ROW, PageStyle

_WIDEST_ASPECT = 8
_TALLEST_ASPECT = 2
_SHORTEST_SIDE = 28
_HEIGHTS_TRIED = 64


@dataclass(frozen=True)
class Page:
    size: tuple[int, int]
    row_length: int
    columns: tuple[tuple[str, ...], ...]
    """Each column's rows of cells, none longer than `row_length`."""


@dataclass(frozen=True)
class Layout:
    style: PageStyle
    pages: tuple[Page, ...]
    missing: Counter[str]
    """The characters drawn as their code point."""

    @property
    def sizes(self) -> tuple[tuple[int, int], ...]:
        """Return each page's width and height in pixels."""
        return tuple(page.size for page in self.pages)


def lay_out(text: str, style: PageStyle) -> Layout:
    """Fill whole pages, then give the rest the shape with the fewest patches. Blank text has no pages."""
    cells, missing = to_cells(text, style)
    row_length = style.row_length(style.width)
    pages = []
    start = 0
    while start < len(cells):
        page, end = _fill(cells, start, row_length, style.column_height, style)
        if end >= len(cells):
            page = _tightest(cells[start:], page, style)
        pages.append(page)
        start = end
    return Layout(style, tuple(pages), missing)


def legend(style: PageStyle) -> str:
    """Return one sentence that tells a model how to read pages of this style."""
    sentence = f"{NEWLINE} is a newline, {TAB} a tab"
    if style.reflow:
        sentence += f", {FOUR_SPACES} 4 spaces"
    if style.columns > 1:
        sentence += "; read each column down, left one first"
    return f"{sentence}."


def row_height(row: str, style: PageStyle) -> int:
    """Return a row's height in pixels, which is greater if it holds a glyph of the fallback font."""
    return FALLBACK_SIZE if COVERED in row else style.cell[1]


def _fill(cells: str, start: int, row_length: int, column_height: int, style: PageStyle) -> tuple[Page, int]:
    """Return one page, cropped to its text, and the position of the first cell that did not fit."""
    columns: list[tuple[str, ...]] = []
    tallest = 0
    while start < len(cells) and len(columns) < style.columns:
        rows = []
        height = 0
        while start < len(cells):
            row, end = _row(cells, start, row_length, style.reflow)
            grown = height + row_height(row, style)
            if grown > column_height:
                break
            rows.append(row)
            start = end
            height = grown
        columns.append(tuple(rows))
        tallest = max(tallest, height)
    longest = max(len(row) for rows in columns for row in rows)
    return Page(_size(len(columns), longest, tallest, style), longest, tuple(columns)), start


def _row(cells: str, start: int, length: int, reflow: bool) -> tuple[str, int]:
    """Return the row that begins at `start`, and where the next one begins. No row ends inside a large glyph."""
    end = start + length
    if not reflow and NEWLINE in cells[start:end]:
        end = cells.index(NEWLINE, start) + 1
    if not cells.startswith(COVERED, end):
        return cells[start:end], end
    while cells[end] == COVERED:
        end -= 1
    return cells[start:end].ljust(length, FILLER), end


def _size(columns: int, row_length: int, text_height: int, style: PageStyle) -> tuple[int, int]:
    text_width = columns * (row_length * style.cell[0] + GUTTER) - GUTTER
    return _side(text_width, style.width, style.patch), _side(text_height, style.height, style.patch)


def _side(text: int, limit: int, patch: int) -> int:
    """Return the pixels of one side of a page: room for the text and the margins, in whole patches."""
    wanted = max(text + 2 * MARGIN, _SHORTEST_SIDE)
    return min(ceil(wanted / patch), limit // patch) * patch


def _tightest(cells: str, loose: Page, style: PageStyle) -> Page:
    """Return the cheapest page that holds all of `cells`, given a `loose` one that does."""
    best = loose
    for bound, row_length in _candidates(cells, style):
        if bound >= _cost(best.size):
            break
        page = _balanced(cells, row_length, style)
        if page and _cost(page.size) < _cost(best.size):
            best = page
    return best


def _candidates(cells: str, style: PageStyle) -> list[tuple[tuple[bool, int, int], int]]:
    """Return pairs of a page's least possible cost and a row length that is worth trying, cheapest first."""
    if style.wrap or not style.reflow:
        return [((False, 0, 0), style.row_length(style.width))]  # where rows end is the user's choice
    step = style.patch * ceil(style.height / style.patch / _HEIGHTS_TRIED)
    longest = style.row_length(style.width)
    candidates = []
    for height in range(style.column_height % step, style.column_height + 1, step):
        rows = height // style.cell[1]
        if rows == 0:
            continue
        needed = max(ceil(len(cells) / (rows * style.columns)), NARROWEST_ROW)
        if needed > longest:
            continue
        size = _size(style.columns, needed, rows * style.cell[1], style)
        odd, area, narrowness = _cost(size)
        # Large glyphs make a page taller than this estimate, which may mend its shape.
        candidates.append(((odd and COVERED not in cells, area, narrowness), style.row_length(size[0])))
        if size[1] > _TALLEST_ASPECT * size[0]:
            break
    return sorted(candidates)


def _balanced(cells: str, row_length: int, style: PageStyle) -> Page | None:
    """Return a page with all of `cells` in columns of about equal height, if they fit."""
    page, end = _fill(cells, 0, row_length, style.column_height, style)
    if end < len(cells):
        return None
    if style.columns == 1:
        return page
    total = sum(row_height(row, style) for rows in page.columns for row in rows)
    for height in range(max(total // style.columns, FALLBACK_SIZE), style.column_height, style.cell[1]):
        even, end = _fill(cells, 0, row_length, height, style)
        if end >= len(cells):
            return even
    return page


def _cost(size: tuple[int, int]) -> tuple[bool, int, int]:
    """Return a page's sort key: a sane shape, then the fewest patches, then the widest, which splits few words."""
    width, height = size
    return width > _WIDEST_ASPECT * height or height > _TALLEST_ASPECT * width, width * height, -width
