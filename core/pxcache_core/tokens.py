"""Token estimates: o200k_base counts, scaled for each model and corrected by the usage that it reports."""

import binascii
import gzip
import io
import threading
from collections.abc import Iterable, Sequence
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from pxcache_core.content import Bucket, bucket_of
from pxcache_core.lru import Lru
from pxcache_core.models import Model
from pxcache_core.prompt import Block, Image, Kind

if TYPE_CHECKING:
    import tiktoken

BLOCK_OVERHEAD = 4
CLIENT_IMAGE_TOKENS = 1500  # about a screenshot, which providers scale down by their own rules

_SLICE_CHARS = 4096  # the tokenizer is quadratic in an unbroken run, and panics on a very long one
_FALLBACK_CHARS_PER_TOKEN = 3.5
_LEAST_TO_LEARN_FROM = 500
_CLOSE_ENOUGH = 0.002
_SEALED_CHARS_PER_TOKEN = 5  # of encrypted reasoning, roughly
_MOST_SEALED_SHARE = 0.1
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The split that belongs to the vocabulary, under the same licence.
_SPLIT = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_loading = threading.Lock()


def vocabulary() -> "tiktoken.Encoding":
    with _loading:
        return _load_vocabulary()


@cache
def _load_vocabulary() -> "tiktoken.Encoding":
    import tiktoken

    with files("pxcache_core").joinpath("data/vocabulary/o200k_base.tiktoken.gz").open("rb") as packed:
        lines = io.BytesIO(gzip.decompress(packed.read()))
    ranks = {binascii.a2b_base64(line.partition(b" ")[0]): rank for rank, line in enumerate(lines)}
    encoding = tiktoken.Encoding("o200k_base", pat_str=_SPLIT, mergeable_ranks=ranks, special_tokens={})
    ranks.clear()  # counting uses the tokenizer's native copy alone
    return encoding


def count(text: str) -> int:
    try:
        encode = vocabulary().encode_ordinary
        return sum(len(encode(text[at : at + _SLICE_CHARS])) for at in range(0, len(text), _SLICE_CHARS))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in the tokenizer is not an Exception
        return round(len(text) / _FALLBACK_CHARS_PER_TOKEN)


class Measure(NamedTuple):
    base_tokens: int
    bucket: Bucket


class Calibration(Struct, frozen=True):
    """A model's tokens for each o200k_base token, by bucket."""

    scales: dict[Bucket, float] = {}


class Estimator:
    """Estimates for one model. `measures` is shared between requests, so a text is counted once."""

    def __init__(self, model: Model, calibration: Calibration, measures: Lru[bytes, Measure]) -> None:
        self._model, self._measures = model, measures
        self._known: dict[bytes, Measure] = {}  # for one request, and so without a lock
        self.scales = {bucket: calibration.scales.get(bucket, model.tokenizer) for bucket in Bucket}

    def text(self, text: str, bucket: Bucket = Bucket.PROSE) -> int:
        return round(count(text) * self.scales[bucket])

    def blocks(self, blocks: Sequence[Block]) -> list[int]:
        return [
            round(base_tokens * self.scales[bucket]) + BLOCK_OVERHEAD + (self.images(b.images) if b.images else 0)
            for b, (base_tokens, bucket) in zip(blocks, self.measure(blocks), strict=True)
        ]

    def at_most(self, block: Block) -> int:
        """Without the tokenizer, which makes no more than one token of a byte."""
        return round(len(block.text.encode()) * max(self.scales.values())) + BLOCK_OVERHEAD + self.images(block.images)

    def images(self, images: Iterable[Image]) -> int:
        return sum(map(self._image, images))

    def _image(self, image: Image) -> int:
        if (vision := self._model.vision) is None or (size := image.measure()) is None:
            return CLIENT_IMAGE_TOKENS
        return vision.tokens([size]) if image.size else min(vision.tokens([size]), CLIENT_IMAGE_TOKENS)

    def measure(self, blocks: Sequence[Block]) -> list[Measure]:
        known = self._known
        known |= self._measures.get_many([block.digest for block in blocks if block.digest not in known])
        return [known.get(block.digest) or self._measure(block) for block in blocks]

    def _measure(self, block: Block) -> Measure:
        if block.static:
            bucket = Bucket.STATIC
        else:
            bucket = bucket_of(block.text) if block.kind in (Kind.RESULT, Kind.TEXT) else Bucket.HISTORY
        measure = self._known[block.digest] = Measure(count(block.text), bucket)
        self._measures.put(block.digest, measure)
        return measure

    def corrected(self, blocks: Sequence[Block], reported: int) -> Calibration | None:
        """The calibration after the provider counted `blocks` as `reported` tokens, if that teaches anything."""
        base = dict.fromkeys(Bucket, 0)
        for base_tokens, bucket in self.measure(blocks):
            base[bucket] += base_tokens
        shares = {bucket: tokens * self.scales[bucket] for bucket, tokens in base.items()}
        text_tokens, images = sum(shares.values()), [image for block in blocks for image in block.images]
        # The client's images and files are a guess, and would teach the wrong thing.
        guessed = Kind.OPAQUE in {block.kind for block in blocks} or not all(image.size for image in images)
        # So would reasoning that the provider counts in full, but that the request holds only in sealed form.
        sealed = sum(len(b.ident) for b in blocks if b.kind is Kind.THINKING) / _SEALED_CHARS_PER_TOKEN
        if guessed or text_tokens < _LEAST_TO_LEARN_FROM or sealed > _MOST_SEALED_SHARE * text_tokens:
            return None
        error = min(max((reported - BLOCK_OVERHEAD * len(blocks) - self.images(images)) / text_tokens, 0.5), 2.0)
        if abs(error - 1) < _CLOSE_ENOUGH:
            return None
        prior = self._model.tokenizer
        # Every bucket moves part of the way, and those that make up the request move further.
        moved = {b: scale * error ** (0.3 + 0.5 * shares[b] / text_tokens) for b, scale in self.scales.items()}
        return Calibration({bucket: min(max(scale, prior / 2), prior * 2) for bucket, scale in moved.items()})
