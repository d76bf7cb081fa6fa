"""Measure the renderer and the fact sheet in CPU time on one core; exit with 1 if the dense style misses a target."""

import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from pxcache_core.rendering.facts import fact_sheet
from pxcache_core.typeset.layout import lay_out
from pxcache_core.typeset.pages import draw
from pxcache_core.typeset.style import PageStyle

LEAST_CHARACTERS_A_SECOND = 2e6
MOST_PAGE_BYTES = 85_000
CHARACTERS = 1_000_000
ROUNDS = 5
DENSE = PageStyle()


def standard_library_source() -> str:
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    return "".join(module.read_text(encoding="utf-8") for module in modules)[:CHARACTERS]


def split(text: str, size: int) -> list[str]:
    return [text[start : start + size] for start in range(0, len(text), size)]


def report(name: str, work: Callable[[str], object], blocks: Sequence[str]) -> float:
    """Print and return the median of several rounds, in characters a second."""
    seconds = []
    for _ in range(ROUNDS):
        start = time.process_time()
        for block in blocks:
            work(block)
        seconds.append(time.process_time() - start)
    rate = sum(map(len, blocks)) / sorted(seconds)[ROUNDS // 2]
    print(f"{name:<44}{rate / 1e6:6.1f} million characters a second")
    return rate


def main() -> None:
    code = standard_library_source()
    blocks = split(code, 4000)
    chinese = "".join(chr(0x4E00 + index * 7919 % 20_000) for index in range(CHARACTERS // 20))
    rates = [
        report("5x8, one text", lambda text: draw(lay_out(text, DENSE)), [code]),
        report("5x8, blocks of 4,000", lambda text: draw(lay_out(text, DENSE)), blocks),
    ]
    report("14px, blocks of 4,000", lambda text: draw(lay_out(text, PageStyle("14px"))), blocks)
    report("5x8, Chinese, blocks of 4,000", lambda text: draw(lay_out(text, DENSE)), split(chinese, 4000))
    report("layout alone, blocks of 4,000", lambda text: lay_out(text, DENSE), blocks)
    report("fact sheet of 400, blocks of 4,000", lambda text: fact_sheet(text, lambda _: False, 400), blocks)

    full_pages = [len(png) for png in draw(lay_out(code, DENSE))[:-1]]
    print(f"full page of code: mean {sum(full_pages) // len(full_pages):,} bytes, largest {max(full_pages):,}")
    for size in (1000, 4000, 8000):
        area = sum(width * height for block in split(code, size) for width, height in lay_out(block, DENSE).sizes)
        print(f"blocks of {size:,}: {len(code) * DENSE.patch**2 / area:.1f} characters a patch")
    if min(rates) < LEAST_CHARACTERS_A_SECOND or max(full_pages) > MOST_PAGE_BYTES:
        sys.exit(f"missed a target: {LEAST_CHARACTERS_A_SECOND:,.0f} characters a second, {MOST_PAGE_BYTES:,} bytes")


if __name__ == "__main__":
    main()
