"""Draws a layout as greyscale PNGs, black on white."""

import struct
import zlib

import numpy as np
from numpy.typing import NDArray

from pxcache_core.rendering.cells import COVERED
from pxcache_core.rendering.glyphs import CodePoints, Pixels, code_points, face, fallback
from pxcache_core.rendering.layout import Layout, Page, row_height
from pxcache_core.rendering.style import FALLBACK_SIZE, GUTTER, MARGIN, PageStyle

_LARGE_PAGE = 500_000
"""Pixels. Large dense pages are what fills a request, so they get twice the compression time to save 5%."""
_REPEATING_LINES = (1, 4, 5)
"""Lines of a 5x8 cell that mostly repeat the line above. Storing their difference from it saves 3%."""
_FILTER_UP = 2


def draw(layout: Layout) -> tuple[bytes, ...]:
    """Return one PNG for each page, of the size that the layout gives."""
    depth = face(layout.style.font).depth
    return tuple(_png(_paint(page, layout.style), depth) for page in layout.pages)


def _paint(page: Page, style: PageStyle) -> Pixels:
    width, height = page.size
    canvas = np.zeros((height, width), np.uint8)
    column_width = page.row_length * style.cell[0]
    for number, rows in enumerate(page.columns):
        left = MARGIN + number * (column_width + GUTTER)
        _paint_column(canvas[MARGIN:, left : left + column_width], rows, style)
        if number:
            canvas[:, left - 1 - GUTTER // 2] = 2 ** face(style.font).depth - 1
    return canvas


def _paint_column(canvas: Pixels, rows: tuple[str, ...], style: PageStyle) -> None:
    font = face(style.font)
    cell_width, cell_height = style.cell
    row_length = canvas.shape[1] // cell_width
    codes = code_points("".join([row.ljust(row_length) for row in rows])).reshape(len(rows), row_length)
    glyphs = font.glyphs(codes)
    bottoms = np.cumsum([row_height(row, style) for row in rows])
    for y, scanline in enumerate(font.scanlines):
        canvas[bottoms - cell_height + y] = scanline.take(glyphs, axis=0).reshape(len(rows), -1)
    row, cell = np.nonzero((glyphs == 0) & (codes != ord(COVERED)))
    if len(row):
        corners = np.stack([bottoms[row] - FALLBACK_SIZE, cell * cell_width])
        _paint_fallback(canvas, codes[row, cell], corners, ink=2**font.depth - 1)


def _paint_fallback(canvas: Pixels, codes: CodePoints, corners: NDArray[np.intp], ink: int) -> None:
    widths = fallback().widths_of(codes)
    for width in np.unique(widths).tolist():
        # Every glyph-sized window of the canvas as a view, so that one assignment stamps them all.
        windows = np.lib.stride_tricks.sliding_window_view(canvas, (FALLBACK_SIZE, width), writeable=True)
        chosen = widths == width
        top, left = corners[:, chosen]
        windows[top, left] = fallback().bitmaps(codes[chosen])[:, :, :width] * np.uint8(ink)


def _png(ink: Pixels, depth: int) -> bytes:
    """Encode pixels as a PNG. Pillow takes three times as long for 1-bit grey, and cannot write 2-bit grey."""
    height, width = ink.shape
    packed = np.packbits(ink, axis=1) if depth == 1 else _pack_two_bits(ink)
    lines = np.zeros((height, 1 + packed.shape[1]), np.uint8)  # the leading 0 of a line means "not filtered"
    np.invert(packed, out=lines[:, 1:])
    if depth == 1:
        repeating = np.array([top + y for top in range(MARGIN, height - 8, 8) for y in _REPEATING_LINES], np.intp)
        lines[repeating] -= lines[repeating - 1]
        lines[repeating, 0] = _FILTER_UP
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, depth, 0, 0, 0, 0),
        b"IDAT" + zlib.compress(lines.data, 5 if depth == 1 and ink.size > _LARGE_PAGE else 1),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )


def _pack_two_bits(ink: Pixels) -> Pixels:
    fours = np.pad(ink, ((0, 0), (0, -ink.shape[1] % 4))).view("<u4")
    # The product gathers the low two bits of four bytes, first pixel highest, in its top byte.
    return np.asarray((fours * np.uint32(0x40100401)) >> 24, np.uint8)
