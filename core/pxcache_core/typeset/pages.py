"""Draws a layout as PNG pages, black on white."""

from pxcache_core.typeset.layout import Layout


def draw(layout: Layout) -> tuple[bytes, ...]:
    """Return one PNG for each page, of the size that the layout gives."""
    from pxcache_core.typeset.painting import png_of  # loads numpy and Pillow, which most processes never need

    return tuple(png_of(page, layout.style) for page in layout.pages)
