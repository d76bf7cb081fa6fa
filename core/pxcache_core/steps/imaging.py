"""Turns text into pages where that pays: the gate, the limits, and the caption and fact sheet that go with them."""

import base64
import contextlib
import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256

from pxcache_core.cache.model import Horizon
from pxcache_core.content import Bucket, bucket_of
from pxcache_core.ledger.records import Drawing, Gate
from pxcache_core.lru import Lru
from pxcache_core.models import Vision
from pxcache_core.prompt import SIGNATURE, Image
from pxcache_core.settings import Settings
from pxcache_core.tokens import BLOCK_OVERHEAD, Estimator
from pxcache_core.typeset.facts import fact_sheet
from pxcache_core.typeset.layout import Layout, lay_out, legend
from pxcache_core.typeset.pages import draw
from pxcache_core.typeset.style import PageStyle
from pxcache_core.typeset.terse import terse

IMAGED = "imaged"
BELOW_THRESHOLD = "below threshold"
NOT_PROFITABLE = "not profitable"
KEPT_SHARP = "kept sharp"
LIMIT = "limit"

ID_CHARS = 12

_MARGIN = 1.1
_SHEET_SHARE = 0.07  # of the text that it stands beside
_SHARE_OF_LIMITS = 0.9  # the rest is left for images that the client may yet send
_BYTES_PER_PIXEL = {"5x8": 0.11, "14px": 0.12}  # in base64, for a dense page
_MISSING_REPORTED = 5

PageCache = Lru[tuple[bytes, PageStyle], tuple[Image, ...]]


def recovery_id(text: str) -> str:
    return sha256(text.encode()).hexdigest()[:ID_CHARS]


def page_style(vision: Vision, settings: Settings) -> PageStyle:
    return vision.style(columns=settings.page_columns, reflow=settings.page_reflow, wrap=settings.page_wrap)


def drawn_text(text: str, bucket: Bucket, settings: Settings) -> str:
    return terse(text) if settings.terse and bucket not in (Bucket.JSON, Bucket.LOG) else text


def sheet_chars(chars: int, settings: Settings) -> int:
    return min(round(chars * _SHEET_SHARE), settings.fact_sheet_chars)


@dataclass
class Room:
    """How many more images, and bytes of them, a request can take."""

    images: int
    size: int

    @classmethod
    def beside(cls, images: list[Image], vision: Vision, earlier: tuple[int, int] = (0, 0)) -> "Room":
        oversized = any(max(image.measure() or [0]) > vision.max_side for image in images)
        most = vision.few_images if oversized else vision.max_images
        used = sum(len(image.data) for image in images)
        return cls(
            int(most * _SHARE_OF_LIMITS) - len(images) - earlier[0],
            int(vision.max_bytes * _SHARE_OF_LIMITS) - used - earlier[1],
        )

    def release(self, pages: Iterable[Image]) -> None:
        for page in pages:
            self.images, self.size = self.images + 1, self.size + len(page.data)


@dataclass(frozen=True)
class Sketch:
    """A drawing that has been costed, and not yet drawn."""

    text: str
    layout: Layout
    caption: str
    gate: Gate
    terse_removed: int


@dataclass
class Painter:
    vision: Vision
    settings: Settings
    estimator: Estimator
    horizon: Horizon
    room: Room
    cache: PageCache

    @cached_property
    def style(self) -> PageStyle:
        return page_style(self.vision, self.settings)

    @property
    def page_chars(self) -> int:
        """About how many characters fill a page."""
        return (
            self.style.row_length(self.style.width)
            * self.style.columns
            * (self.style.column_height // self.style.cell[1])
        )

    def rough_tokens(self, chars: int, *, whole_pages: bool = True) -> int:
        """What pages of so many characters cost with their fact sheet, before any layout."""
        page = self.vision.tokens([(self.style.width, self.style.height)])
        pages = chars / self.page_chars
        cropped = self.vision.patch > 1 or not whole_pages
        return round(page * _MARGIN * (pages if cropped else math.ceil(pages)) + sheet_chars(chars, self.settings) / 2)

    def text_tokens(self, text: str, bucket: Bucket) -> int:
        per_token = self.settings.chars_per_token
        return round(len(text) / per_token) if per_token else self.estimator.text(text, bucket)

    def is_pinned(self, tool: str, text: str) -> bool:
        if tool in self.settings.pin_tools or any(re.search(pattern, text) for pattern in self.settings.pin_patterns):
            return True
        with contextlib.suppress(Exception):  # a callback that raises pins nothing
            return bool(self.settings.pin and self.settings.pin(tool, text))
        return False

    def caption(self, what: str, original: str, text: str, known: Callable[[str], bool], remark: str = "") -> str:
        """Says truthfully who drew the pages; wording that claims authority for them has drawn refusals."""
        facts = fact_sheet(text, known, sheet_chars(len(text), self.settings))
        caption = (
            f"{SIGNATURE} {recovery_id(original)}: the user's local proxy drew {what} as the following images "
            f"to save tokens. {legend(self.style)}{remark}]"
        )
        return f"{caption}\nExact strings in them: {facts}" if facts else caption

    def sketch(self, text: str, caption: str, *, replaces: int | None = None, bucket: Bucket | None = None) -> Sketch:
        """Weigh pages of `text` against sending it as text, or against `replaces` tokens.

        Both sides are cold here. Text that is warm is only imaged in an epoch, where the planner charges for the cache.
        """
        bucket = bucket or bucket_of(text)
        drawn = drawn_text(text, bucket, self.settings)
        layout = lay_out(drawn, self.style)
        text_tokens = self.text_tokens(text, bucket) if replaces is None else replaces
        pages = self.vision.tokens(layout.sizes) + BLOCK_OVERHEAD * len(layout.sizes)
        image_tokens = round(pages * _MARGIN) + self.estimator.text(caption)
        text_cost, image_cost = self.horizon.cost(text_tokens), self.horizon.cost(image_tokens)
        size = sum(width * height for width, height in layout.sizes) * _BYTES_PER_PIXEL[self.style.font]
        if not layout.sizes or image_cost >= text_cost:
            verdict = NOT_PROFITABLE
        else:
            verdict = IMAGED if len(layout.sizes) <= self.room.images and size <= self.room.size else LIMIT
        gate = Gate(
            verdict, len(text), text_tokens, image_tokens, round(text_cost), round(image_cost), self.horizon.turns
        )
        return Sketch(drawn, layout, caption, gate, len(text) - len(drawn))

    def draw(self, sketch: Sketch, original: str) -> Drawing:
        key = (sha256(sketch.text.encode()).digest(), self.style)
        if not (pages := self.cache.get(key)):
            pages = tuple(
                Image(base64.b64encode(png).decode(), size=size, sha=sha256(png).hexdigest())
                for png, size in zip(draw(sketch.layout), sketch.layout.sizes, strict=True)
            )
            self.cache.put(key, pages, sum(len(page.data) for page in pages))
        self.room.images -= len(pages)
        self.room.size -= sum(len(page.data) for page in pages)
        missing = {f"U+{ord(char):04X}": n for char, n in sketch.layout.missing.most_common(_MISSING_REPORTED)}
        return Drawing(sketch.caption, pages, sketch.gate, recovery_id(original), missing, sketch.terse_removed)
