"""Paints a page's glyphs with numpy, and has Pillow encode the pixels."""

import io
import zlib

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pxcache_core.rendering.cells import COVERED
from pxcache_core.typeset.glyphs import CodePoints, Pixels, code_points, face, fallback
from pxcache_core.typeset.layout import Page, row_height
from pxcache_core.typeset.style import FALLBACK_SIZE, GUTTER, MARGIN, PageStyle

_PALETTES = {1: bytes.fromhex("ffffff 000000"), 2: bytes.fromhex("ffffff aaaaaa 555555 000000")}
"""The RGB colours from paper to full ink, by a font's bits a pixel."""
_LARGE_PAGE_PIXELS = 500_000


def png_of(page: Page, style: PageStyle) -> bytes:
    """Return the page as a PNG with as many bits a pixel as its font has."""
    depth = face(style.font).depth
    image = Image.fromarray(_paint(page, style))
    image.putpalette(_PALETTES[depth])
    # The quickest compression will do, except that a full page of the dense font should stay under 85 kB.
    level = 4 if depth == 1 and image.width * image.height > _LARGE_PAGE_PIXELS else 1
    file = io.BytesIO()
    image.save(file, "PNG", bits=depth, compress_level=level, compress_type=zlib.Z_DEFAULT_STRATEGY)
    return file.getvalue()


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
