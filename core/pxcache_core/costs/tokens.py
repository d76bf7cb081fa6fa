"""Tells how many tokens a text has, in three ways.

- `guess_tokens` needs only a size.
- `estimate` reads the text at C speed, and is usually within a few percent of OpenAI's o200k_base tokenizer.
- `count` runs that tokenizer. It is twelve times as slow and takes 48 MB, so an ordinary request never uses it.

An `Estimator` scales these for a model. It starts from the factor in the model table, which the usage that the
provider reports then corrects for each kind of text.
"""

import binascii
import gzip
import io
import logging
import string
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from enum import IntEnum
from functools import cache
from importlib.resources import files
from typing import TYPE_CHECKING, NamedTuple

from msgspec import Struct

from pxcache_core.agents.content import Bucket, bucket_of
from pxcache_core.catalog.models import Model
from pxcache_core.prompt.blocks import Block, Image, Kind
from pxcache_core.prompt.lru import Lru
from pxcache_core.store.table import Table

if TYPE_CHECKING:
    import tiktoken

BLOCK_OVERHEAD = 4
SEALED_CHARS_PER_TOKEN = 5  # of encrypted reasoning, roughly
CLIENT_IMAGE_TOKENS = 1500  # about a screenshot, which providers scale down by their own rules

# A document's pages cost tokens, and its base64 does not. Only its size hints at their number.
_ATTACHED_CHARS_PER_TOKEN = 60
_MOST_ATTACHED_TOKENS = 100_000

_SLICE_CHARS = 4096  # the tokenizer is quadratic in an unbroken run, and panics on a very long one
_LEAST_TO_LEARN_FROM = 500
_CLOSE_ENOUGH = 0.002
_MOST_SEALED_SHARE = 0.1
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
# The split that belongs to the vocabulary, under the same licence.
_SPLIT = (
    f"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_loading = threading.Lock()


class Guess(IntEnum):
    """How many bytes or characters a guess takes for one token."""

    AT_MOST = 2  # hardly any text has more tokens than this gives
    LIKELY = 3
    AT_LEAST = 4  # hardly any prompt has fewer


def guess_tokens(size: int, guess: Guess = Guess.LIKELY) -> int:
    """Guess the tokens in `size` bytes or characters, for a caller that does not have the text or cannot wait."""
    return size // guess


def vocabulary() -> "tiktoken.Encoding":
    """Return the o200k_base tokenizer. The first call loads it, and other threads wait for that."""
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
    """Count a text's o200k_base tokens with the tokenizer. If the tokenizer fails, estimate them."""
    try:
        encode = vocabulary().encode_ordinary
        return sum(len(encode(text[at : at + _SLICE_CHARS])) for at in range(0, len(text), _SLICE_CHARS))
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException:  # a panic in the tokenizer is not an Exception
        logging.getLogger("pxcache.faults").debug("the tokenizer failed", exc_info=True)
        return estimate(text)


# The estimate sorts characters into 16 classes by their first byte in UTF-8. The other bytes are dropped.
CHARACTER_CLASSES = {
    "vowel": b"aeiouy",
    "common consonant": b"cdhlmnprst",
    "rare consonant": b"bfgjkqvwxz",
    "capital": string.ascii_uppercase.encode(),
    "digit": string.digits.encode(),
    "space": b" \t",
    "line break": b"\r\n",
    "joins words": b"_./'",
    "draws rules": b"-=*#",
    "ends a phrase": b",:;)]}>",
    "other punctuation": b'!"$%&(+<?@[\\^`{|~' + bytes([*range(9), 11, 12, *range(14, 32), 127]),
    "Latin and Greek": bytes(range(0xC0, 0xD0)),
    "Cyrillic to Thai": bytes(range(0xD0, 0xE1)),
    "symbol": bytes(range(0xE1, 0xE3)),
    "CJK": bytes(range(0xE3, 0xF0)),
    "emoji": bytes(range(0xF0, 0x100)),
}
WEIGHT_OF_A_TOKEN = 60
# What a character adds: a row for its class, a column for the class of the one before it.
# `scripts/fit_tokens.py` prints this table.
_WEIGHTS = """
  4   1   3  19  38  28  46  41  30  60  42  60  31   1  19  30
  1   5   7  52  60  25  53  20  44  60  60  57  33   1  19  30
  1  24  37  60  60  28  60  27  51  60  59  60  31  25  19  30
 52  36  60  17  60   1  41  10  60   1  34  60  60  53  60  30
 60  60  60  60  20  60  27  60  46  42  60  59  14  33  60  30
 36  23   1   1  60   4  60  40  22  31  32   1   3   1   1  17
 60  60  17  60  60  40   8   1  41   1  10  47  60   1  60  30
 57  41  34  34  56  60  28   1   1  45  39   1  60  40   1  30
 51  15  52  60  53  45  60   1   2  12  28  48  60  60  35  30
 34  47  40  37  60   1   1  19  48   1  38  54  37   5  11  30
 17  22  12  47  60  41  60  10  57  19  11  12   5  26  60  30
120  28  50  54  90   2  76  78 116  62  88  28 120 120  80  60
 60  59  69  69  72  31 115 120 120  52 120 120  15 120  80  60
  3   3   3   3  98 158 140  69 156  80 107   3 180   3 180  84
 75 102 121  82 132  62  64 122 125  41  61 110 131 145  40  90
149 118 105  76 132 137 143 104 111 107 116 120 120 122 118 108
"""
_WEIGHT_OF_PAIR = bytes(map(int, _WEIGHTS.split()))
_CLASS_OF_BYTE = bytes.maketrans(
    b"".join(CHARACTER_CLASSES.values()),
    bytes(number for number, members in enumerate(CHARACTER_CLASSES.values()) for _ in members),
)
_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
_SAMPLES = 64
_SAMPLE_CHARS = 1024


def class_pairs(text: str) -> bytes:
    """Return a byte for each character: its class in the upper four bits, and that of the one before in the lower.

    The text is taken to follow a line break. One shift of a huge integer makes all pairs without a loop in Python.
    """
    classes = f"\n{text}".encode(errors="replace").translate(_CLASS_OF_BYTE, _CONTINUATION_BYTES)
    number = int.from_bytes(classes)
    return (number << 4 | number >> 8).to_bytes(len(classes))[1:]


def estimate(text: str) -> int:
    """Estimate a text's o200k_base tokens without the tokenizer. A long text is judged by evenly spaced samples."""
    if not text:
        return 0
    sample = text
    if len(text) > _SAMPLES * _SAMPLE_CHARS:
        starts = (len(text) * number // _SAMPLES for number in range(_SAMPLES))
        sample = "".join(text[start : start + _SAMPLE_CHARS] for start in starts)
    weight = sum(class_pairs(sample).translate(_WEIGHT_OF_PAIR))
    return max(round(weight / WEIGHT_OF_A_TOKEN * len(text) / len(sample)), 1)


class Measure(NamedTuple):
    """A text's estimated o200k_base tokens, and its kind."""

    base_tokens: int
    bucket: Bucket


class Calibration(Struct, frozen=True):
    """A model's tokens for each o200k_base token, by bucket."""

    scales: dict[Bucket, float] = {}


CALIBRATIONS = Table(b"c", Calibration)  # by model


class Estimator:
    """Estimates for one model. `measures` is shared between requests, so a text is read once."""

    def __init__(
        self,
        model: Model,
        calibration: Calibration,
        measures: Lru[Hashable, Measure],
        count_exactly: Callable[[str], int] = count,
    ) -> None:
        self._model = model
        self._measures = measures
        self._count_exactly = count_exactly
        self.scales = {bucket: calibration.scales.get(bucket, model.tokenizer) for bucket in Bucket}

    def text(self, text: str, bucket: Bucket = Bucket.PROSE) -> int:
        return round(estimate(text) * self.scales[bucket])

    def exact_text(self, text: str, bucket: Bucket = Bucket.PROSE) -> int:
        """Like `text`, but by the tokenizer, which is slow and takes 48 MB once it is loaded."""
        return round(self._count_exactly(text) * self.scales[bucket])

    def blocks(self, blocks: Sequence[Block]) -> list[int]:
        return [other + round(text * self.scales[bucket]) for other, text, bucket in map(self.measure, blocks)]

    def at_most(self, block: Block) -> int:
        """Return a bound on a block's tokens without reading its text. A byte is at most one token."""
        return round(len(block.text.encode()) * max(self.scales.values())) + self._apart_from_text(block)

    def images(self, images: Iterable[Image]) -> int:
        return sum(map(self._image, images))

    def _image(self, image: Image) -> int:
        vision = self._model.vision
        size = image.measure() if vision else None
        if vision is None or size is None:
            return CLIENT_IMAGE_TOKENS
        if image.size:  # one of pxcache's own pages, which the provider does not scale down
            return vision.tokens([size])
        return min(vision.tokens([size]), CLIENT_IMAGE_TOKENS)

    def measure(self, block: Block) -> tuple[int, int, Bucket]:
        """Return a block's tokens apart from its text, its text's tokens before scaling, and the kind of that text."""
        if block.for_program:
            return 0, 0, Bucket.HISTORY
        if block.kind is Kind.THINKING and self._model.binds_thinking:
            sealed = len(block.ident) // SEALED_CHARS_PER_TOKEN
            if sealed > guess_tokens(len(block.text)):  # the text is only a summary
                return BLOCK_OVERHEAD, sealed, Bucket.THINKING
        key = block.digest, block.kind, block.static  # the same text is of another kind in another place
        measure = self._measures.get(key)
        if measure is None:
            measure = Measure(estimate(block.text), _bucket(block))
            self._measures.put(key, measure)
        return self._apart_from_text(block), measure.base_tokens, measure.bucket

    def _apart_from_text(self, block: Block) -> int:
        tokens = BLOCK_OVERHEAD
        if block.images:
            tokens += self.images(block.images)
        if block.attached:
            tokens += min(CLIENT_IMAGE_TOKENS + block.attached // _ATTACHED_CHARS_PER_TOKEN, _MOST_ATTACHED_TOKENS)
        return tokens

    def calibrated(
        self, text_tokens: Mapping[Bucket, int], other_tokens: int, sealed_chars: int, reported: int
    ) -> Calibration | None:
        """Return the calibration after the provider counted a request as `reported` tokens, or None if it stands.

        `text_tokens` are the request's unscaled tokens of text, `other_tokens` all the rest, and `sealed_chars` the
        length of its reasoning signatures. Do not pass a request with a client's images or files, which are a guess.
        """
        shares = {bucket: text_tokens.get(bucket, 0) * scale for bucket, scale in self.scales.items()}
        expected = sum(shares.values())
        if expected < _LEAST_TO_LEARN_FROM:
            return None
        # A model that does not bind sealed reasoning may or may not count it.
        if not self._model.binds_thinking and sealed_chars / SEALED_CHARS_PER_TOKEN > _MOST_SEALED_SHARE * expected:
            return None
        error = _within_factor_two((reported - other_tokens) / expected, 1)
        if abs(error - 1) < _CLOSE_ENOUGH:
            return None
        scales = {}
        for bucket, scale in self.scales.items():
            # Every bucket moves part of the way, and those that make up the request move further.
            step = 0.3 + 0.5 * shares[bucket] / expected
            scales[bucket] = _within_factor_two(scale * error**step, self._model.tokenizer)
        return Calibration(scales)


def _bucket(block: Block) -> Bucket:
    if block.static:
        return Bucket.STATIC
    if block.kind in (Kind.RESULT, Kind.TEXT):
        return bucket_of(block.text)
    return Bucket.HISTORY


def _within_factor_two(value: float, centre: float) -> float:
    return min(max(value, centre / 2), centre * 2)
