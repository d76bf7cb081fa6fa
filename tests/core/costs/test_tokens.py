import pytest

from pxcache_core.agents.content import Bucket
from pxcache_core.catalog.models import Model, Vision
from pxcache_core.costs import tokens
from pxcache_core.costs.tokens import Calibration, Estimator, count
from pxcache_core.prompt.blocks import Block, Image, Kind
from pxcache_core.prompt.layers import layers_of
from pxcache_core.prompt.lru import Lru
from tests.fakes.work import png

MODEL = Model(tokenizer=1.5, vision=Vision(patch=28, base_tokens=3))


def block(text="", kind=Kind.TEXT, **fields):
    return Block(kind, "user", text, **fields).seal()


def estimator(calibration=None):
    return Estimator(MODEL, calibration or Calibration(), Lru(100))


def corrected(estimator, blocks, reported):
    return estimator.corrected(blocks, layers_of(blocks, estimator.measure), reported)


PROSE = block(" word" * 800)


def test_the_shipped_vocabulary_is_o200k_base():
    assert tokens.vocabulary().encode_ordinary("Hello, world!") == [13225, 11, 2375, 0]


@pytest.mark.parametrize(
    ("text", "expected"), [("", 0), ("<|endoftext|>", 7), ("a\ud83d", 2), ("a" * 2**20, 2**17)], ids=range(4)
)
def test_special_tokens_half_emoji_and_long_runs_are_ordinary_text(text, expected):
    assert count(text) == expected


def test_a_panic_in_the_tokenizer_gives_a_rough_count_but_an_interrupt_passes(monkeypatch):
    class Tokenizer:
        def encode_ordinary(self, text):
            raise KeyboardInterrupt if text == "^C" else BaseException("panic")

    monkeypatch.setattr(tokens, "vocabulary", Tokenizer)
    assert count("x" * 700) == 200
    with pytest.raises(KeyboardInterrupt):
        count("^C")


def test_estimates_are_scaled_for_the_model_and_include_images():
    page, screenshot = block(images=(Image("", size=(1568, 728)),)), block(images=(Image("x"),))
    assert estimator().blocks([PROSE, page, screenshot]) == [1200 + 4, 1456 + 3 + 4, 1500 + 4]


@pytest.mark.parametrize(("reported", "scale"), [(1004, 1.25), (1204, 1.5), (10**9, 3.0), (1, 0.75)])
def test_calibration_converges_on_reported_usage_within_a_factor_of_two(reported, scale):
    calibration = None
    for _ in range(8):
        calibration = corrected(estimator(calibration), [PROSE], reported) or calibration
    assert estimator(calibration).scales[Bucket.PROSE] == pytest.approx(scale, abs=0.01)


def test_the_kind_of_text_that_was_counted_moves_furthest():
    scales = corrected(estimator(), [PROSE], 1500).scales
    assert 1.5 < scales[Bucket.JSON] < scales[Bucket.PROSE] < 1500 / 800


@pytest.mark.parametrize(
    "blocks",
    [
        [block("Too short")],
        [PROSE, block(images=(Image("x"),))],
        [PROSE, block("a PDF", Kind.OPAQUE)],
        [PROSE, block("", Kind.THINKING, ident="c2Vh" * 2000)],
    ],
)
def test_nothing_is_learnt_from_a_request_that_cannot_be_counted_here(blocks):
    assert corrected(estimator(), blocks, 3000) is None


def test_a_clients_image_costs_by_its_size_until_the_provider_would_scale_it_down():
    assert [estimator().images([Image(png(side, side))]) for side in (56, 4000)] == [4 + 3, 1500]
