"""Turns text into pages where that pays, and writes the caption and the fact sheet that go with them.

The *gate* compares the cost of the pages with that of the text, and checks the provider's limits on images.
"""

import base64
import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from pxcache_core.agents.content import Bucket, bucket_of
from pxcache_core.catalog.models import Vision
from pxcache_core.costs.cache import Pricing
from pxcache_core.costs.tokens import BLOCK_OVERHEAD, Estimator
from pxcache_core.prompt.blocks import SIGNATURE, Image
from pxcache_core.prompt.lru import Lru
from pxcache_core.rendering.facts import fact_sheet
from pxcache_core.rendering.terse import terse
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.way_back import recovery_id, way_back
from pxcache_core.store.records import Drawing, ImagingDecision
from pxcache_core.typeset.layout import Layout, lay_out, legend
from pxcache_core.typeset.style import PageStyle

IMAGED = "imaged"
BELOW_THRESHOLD = "below threshold"
NOT_PROFITABLE = "not profitable"
KEPT_SHARP = "kept sharp"
LIMIT = "limit"

_MARGIN = 1.1  # by which pages must be cheaper than text
_SHEET_SHARE = 0.07  # of the text that it stands beside
_SHARE_OF_LIMITS = 0.9  # the rest is left for images that the client may yet send
_BYTES_PER_PIXEL = {"5x8": 0.11, "14px": 0.12}  # in base64, for a dense page
_MISSING_REPORTED = 5

PageCache = Lru[tuple[str, bytes, PageStyle], tuple[Image, ...]]  # by tenant, digest of the text and style


@dataclass(frozen=True)
class ImageOptions(Options):
    heading = "Text as pages"

    image_all_models: bool = described(
        False, "Image for every vision model, not only those whose reading is published.", max=True
    )
    image_results: bool = described(False, "Image long results other than file reads.", max=True)
    image_reads: bool = described(False, "Image long file reads.", max=True)
    image_results_min_chars: int = described(
        6000, "Results shorter than this are not imaged when first sent.", max=1200
    )
    image_old_results: bool = described(
        False, "When old turns are shortened, image old results that are not masked.", max=True
    )
    image_old_results_min_chars: int = described(2000, "Old results shorter than this are not imaged.")
    image_tools: bool = described(False, "Image tool descriptions as one reference sheet.", max=True)
    image_tools_min_chars: int = described(2000, "Tool descriptions that total less than this stay text.")
    image_system: bool = described(False, "Image the static part of the system prompt.", max=True)
    image_system_min_chars: int = described(2000, "System blocks shorter than this stay text.")
    image_reminders: bool = described(False, "Image long system-reminder blocks.")
    image_reminders_min_chars: int = described(6000, "Reminders shorter than this stay text.")
    max_pages: int = described(10, "The most pages for one result; a longer one is cut to fit.", 1)
    page_columns: int = described(1, "Columns side by side on a page.", 1)
    page_reflow: bool = described(True, "Fill rows, with a visible sign for each line break.")
    page_wrap: int = described(0, "Wrap rows at this many characters; 0 is as wide as fits.")
    fact_sheet_chars: int = described(2500, "The most characters in the fact sheet beside a set of pages.")
    terse: bool = described(False, "Drop articles, fillers and politeness from prose that is about to be imaged.")
    pin_tools: tuple[str, ...] = described((), "Tools whose results are never imaged.")
    pin_patterns: tuple[str, ...] = described((), "Text that matches one of these regular expressions is never imaged.")
    chars_per_token: float = described(0.0, "Characters in a token for the imaging gate; 0 counts and calibrates.")
    # Given a tool's name (empty for other text) and the text; true keeps it from being imaged.
    pin: Callable[[str, str], bool] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for pattern in self.pin_patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"pin_patterns must be regular expressions; {pattern!r} is not: {error}") from None

    def style(self, vision: Vision) -> PageStyle:
        return vision.style(columns=self.page_columns, reflow=self.page_reflow, wrap=self.page_wrap)

    def drawn_text(self, text: str, bucket: Bucket) -> str:
        """Return the text as it is to be drawn."""
        if self.terse and bucket not in (Bucket.JSON, Bucket.LOG):
            return terse(text)
        return text

    def sheet_chars(self, chars: int) -> int:
        """Return the most characters in the fact sheet of a text of this length."""
        return min(round(chars * _SHEET_SHARE), self.fact_sheet_chars)


@dataclass
class ImageBudget:
    """How many more images, and bytes of them, a request can take."""

    images: int
    size: int

    @classmethod
    def beside(cls, images: list[Image], vision: Vision, earlier: tuple[int, int] = (0, 0)) -> "ImageBudget":
        """Return what is left beside a request's `images`, and the count and bytes of those that the provider holds."""
        earlier_images, earlier_bytes = earlier
        oversized = any(max(image.measure() or [0]) > vision.max_side for image in images)
        most = vision.few_images if oversized else vision.max_images
        used = _bytes_of(images)
        return cls(
            int(most * _SHARE_OF_LIMITS) - len(images) - earlier_images,
            int(vision.max_bytes * _SHARE_OF_LIMITS) - used - earlier_bytes,
        )

    def take(self, pages: Sequence[Image]) -> None:
        self.images -= len(pages)
        self.size -= _bytes_of(pages)

    def release(self, pages: Sequence[Image]) -> None:
        self.images += len(pages)
        self.size += _bytes_of(pages)


@dataclass(frozen=True)
class Sketch:
    """A drawing that has been costed, and not yet drawn."""

    text: str
    layout: Layout
    caption: str
    gate: ImagingDecision
    terse_removed: int


@dataclass
class Renderer:
    """Weighs and draws the pages of one request."""

    vision: Vision
    style: PageStyle
    options: ImageOptions
    estimator: Estimator
    pricing: Pricing
    room: ImageBudget
    cache: PageCache
    paint: Callable[[Layout], tuple[bytes, ...]]  # gives the PNG of each page
    tenant: str = ""
    has_shell: bool = False  # the agent can recall what is drawn
    originals: dict[str, str] = field(default_factory=dict)  # of all that it drew, by recovery id

    @property
    def page_chars(self) -> int:
        """About how many characters fill a page."""
        rows = self.style.column_height // self.style.cell[1]
        return self.style.row_length(self.style.width) * self.style.columns * rows

    def rough_tokens(self, chars: int, *, whole_pages: bool = True) -> int:
        """Return what pages of so many characters cost with their fact sheet, before any layout."""
        page_tokens = self.vision.tokens([(self.style.width, self.style.height)])
        pages = chars / self.page_chars
        if whole_pages and self.vision.patch <= 1:  # a cropped page costs as much as a full one
            pages = math.ceil(pages)
        return round(page_tokens * _MARGIN * pages + self.options.sheet_chars(chars) / 2)

    def text_tokens(self, text: str, bucket: Bucket) -> int:
        """Return the tokens of a text for the gate, which counts them with the exact tokenizer."""
        if self.options.chars_per_token:
            return round(len(text) / self.options.chars_per_token)
        return self.estimator.exact_text(text, bucket)

    def is_pinned(self, tool: str, text: str) -> bool:
        """Return whether the user wants this text, or all results of this tool, never to be drawn."""
        if tool in self.options.pin_tools or any(re.search(pattern, text) for pattern in self.options.pin_patterns):
            return True
        try:
            return bool(self.options.pin and self.options.pin(tool, text))
        except Exception:  # a callback that raises pins nothing
            logging.getLogger("pxcache.faults").debug("the pin function failed", exc_info=True)
            return False

    def caption(self, what: str, original: str, text: str, known: Callable[[str], bool], remark: str = "") -> str:
        """Return a caption that says who drew the pages. Wording that claims authority for them has drawn refusals."""
        facts = fact_sheet(text, known, self.options.sheet_chars(len(text)))
        ident = recovery_id(original)
        sentences = [
            f"{SIGNATURE} {ident}: the user's local proxy drew {what} as the following images to save tokens.",
            f"{legend(self.style)}{remark}",
            "Ids and numbers are easily misread in them.",
            way_back(ident, "the exact text", has_shell=self.has_shell),
        ]
        if facts:
            sentences.append(f"Only some of their exact strings follow, unordered and unpaired: {facts}")
        return " ".join(filter(None, sentences)) + "]"

    def sketch(self, text: str, caption: str, *, replaces: int | None = None, bucket: Bucket | None = None) -> Sketch:
        """Weigh pages of `text` against sending it as text, or against `replaces` tokens.

        Both sides are cold here. Text that is warm is only imaged in an epoch, where the planner charges for the cache.
        """
        bucket = bucket or bucket_of(text)
        drawn = self.options.drawn_text(text, bucket)
        layout = lay_out(drawn, self.style)
        text_tokens = self.text_tokens(text, bucket) if replaces is None else replaces
        pages = self.vision.tokens(layout.sizes) + BLOCK_OVERHEAD * len(layout.sizes)
        image_tokens = round(pages * _MARGIN) + self.estimator.exact_text(caption)
        text_cost = self.pricing.cost(text_tokens)
        image_cost = self.pricing.cost(image_tokens)
        size = sum(width * height for width, height in layout.sizes) * _BYTES_PER_PIXEL[self.style.font]
        if not layout.sizes or image_cost >= text_cost:
            verdict = NOT_PROFITABLE
        elif len(layout.sizes) > self.room.images or size > self.room.size:
            verdict = LIMIT
        else:
            verdict = IMAGED
        gate = ImagingDecision(
            verdict, len(text), text_tokens, image_tokens, round(text_cost), round(image_cost), self.pricing.turns
        )
        return Sketch(drawn, layout, caption, gate, len(text) - len(drawn))

    def draw(self, sketch: Sketch, original: str) -> Drawing:
        """Draw a sketch's pages, and count them against the request's room. `original` is what a recall brings back."""
        ident = recovery_id(original)
        self.originals[ident] = original
        key = (self.tenant, sha256(sketch.text.encode()).digest(), self.style)
        pages = self.cache.get(key)
        if not pages:
            pages = tuple(
                Image(base64.b64encode(png).decode(), size=size, sha=sha256(png).hexdigest())
                for png, size in zip(self.paint(sketch.layout), sketch.layout.sizes, strict=True)
            )
            self.cache.put(key, pages, _bytes_of(pages))
        self.room.take(pages)
        missing = {f"U+{ord(char):04X}": count for char, count in sketch.layout.missing.most_common(_MISSING_REPORTED)}
        return Drawing(sketch.caption, pages, sketch.gate, ident, missing, sketch.terse_removed)


def _bytes_of(images: Sequence[Image]) -> int:
    return sum(len(image.data) for image in images)
