"""Draws a layout as PNG pages, black on white."""

from hashlib import sha256
from itertools import chain

from pxcache_core.typeset.layout import Layout


def draw(layout: Layout) -> tuple[bytes, ...]:
    """Return one PNG for each page, of the size that the layout gives."""
    from pxcache_core.typeset.painting import png_of  # loads numpy and Pillow, which most processes never need

    return tuple(png_of(page, layout.style) for page in layout.pages)


def stand_ins(layout: Layout) -> tuple[bytes, ...]:
    """Return a few bytes for each page, which differ where its rows do. They serve where only its price is needed."""
    return tuple(sha256("\n".join(chain.from_iterable(page.columns)).encode()).digest() for page in layout.pages)
