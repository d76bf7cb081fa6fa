import base64
import gzip
import inspect
import json
import random
import textwrap
from pathlib import Path

import pytest

from pxcache_core.agents.content import Bucket
from pxcache_core.catalog.models import Model, Vision
from pxcache_core.costs import tokens
from pxcache_core.costs.tokens import Calibration, Estimator, Guess, count, estimate, guess_tokens
from pxcache_core.prompt.blocks import Block, Image, Kind
from pxcache_core.prompt.lru import Lru
from tests.fakes.work import png

MODEL = Model(tokenizer=1.5, vision=Vision(patch=28, base_tokens=3))


def block(text="", kind=Kind.TEXT, **fields):
    return Block(kind, "user", text, **fields).seal()


def estimator(calibration=None):
    return Estimator(MODEL, calibration or Calibration(), Lru(100))


def calibrated(estimator, reported, text_tokens=None, sealed_chars=0):
    return estimator.calibrated({Bucket.PROSE: text_tokens or PROSE_TOKENS}, 4, sealed_chars, reported)


PROSE = block(" word" * 800)
PROSE_TOKENS = estimate(PROSE.text)
SAMPLES = Path(__file__).parents[2] / "samples"
TEXTS = {
    "code": inspect.getsource(textwrap),
    "prose": random.__doc__ + json.__doc__,
    "log": gzip.decompress((SAMPLES / "output/cargo.txt.gz").read_bytes()).decode(),
    "json": json.dumps([{"id": number, "name": name} for number, name in enumerate(dir(str))]),
    "base64": base64.b64encode(random.Random(0).randbytes(3000)).decode(),
    "russian": "Тесты прошли успешно, но сборка завершилась ошибкой, потому что файл не найден.\n" * 9,
    "japanese": "テストは成功しましたが、設定ファイルが見つからないため、ビルドに失敗しました。\n" * 9,
    "emoji": "Done 🎉 and shipped 🚀, thanks 👍\n" * 9,
}


@pytest.mark.parametrize("kind", TEXTS)
def test_the_estimate_is_near_the_tokenizers_count(kind):
    tolerance = 0.12 if TEXTS[kind].isascii() else 0.25
    assert estimate(TEXTS[kind]) == pytest.approx(count(TEXTS[kind]), rel=tolerance)


def test_a_long_text_is_sampled_all_along():
    halves = [TEXTS["code"] * 20, TEXTS["base64"] * 100]
    assert estimate("".join(halves)) == pytest.approx(sum(map(count, halves)), rel=0.1)


@pytest.mark.parametrize(
    "text", ["a", "=", "\0" * 99, "a1" * 99, "é1" * 99, "語1" * 99, "🎉a" * 99, "a\ud83d"], ids=ascii
)
def test_the_estimate_is_at_least_one_token_and_at_most_one_for_each_byte(text):
    assert 1 <= estimate(text) <= len(text.encode(errors="replace"))


def test_only_an_exact_count_loads_the_tokenizer(monkeypatch):
    real = tokens.vocabulary
    loads = []
    monkeypatch.setattr(tokens, "vocabulary", lambda: loads.append(1) or real())
    assert estimator().text("") == 0
    assert estimator().text(PROSE.text) + 4 == estimator().blocks([PROSE])[0]
    assert not loads
    assert estimator().exact_text(PROSE.text) == 1200
    assert loads


@pytest.mark.parametrize("kind", ["code", "json", "log"])
def test_a_guess_from_the_size_lies_between_its_bounds(kind):
    size = len(TEXTS[kind])
    assert guess_tokens(size, Guess.AT_LEAST) < guess_tokens(size) < guess_tokens(size, Guess.AT_MOST)
    assert count(TEXTS[kind]) < guess_tokens(size, Guess.AT_MOST)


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
    assert count(PROSE.text) == PROSE_TOKENS
    with pytest.raises(KeyboardInterrupt):
        count("^C")


def test_estimates_are_scaled_for_the_model_and_include_images():
    page, screenshot = block(images=(Image("", size=(1568, 728)),)), block(images=(Image("x"),))
    assert estimator().blocks([PROSE, page, screenshot]) == [round(1.5 * PROSE_TOKENS) + 4, 1456 + 3 + 4, 1500 + 4]


@pytest.mark.parametrize(("ratio", "scale"), [(1.25, 1.25), (1.5, 1.5), (10**6, 3.0), (0, 0.75)])
def test_calibration_converges_on_reported_usage_within_a_factor_of_two(ratio, scale):
    reported = round(ratio * PROSE_TOKENS) + 4
    calibration = None
    for _ in range(8):
        calibration = calibrated(estimator(calibration), reported) or calibration
    assert estimator(calibration).scales[Bucket.PROSE] == pytest.approx(scale, abs=0.01)


def test_the_kind_of_text_that_was_counted_moves_furthest():
    scales = calibrated(estimator(), 2 * PROSE_TOKENS).scales
    assert 1.5 < scales[Bucket.JSON] < scales[Bucket.PROSE] < 2


@pytest.mark.parametrize("request_has", [{"text_tokens": 3}, {"sealed_chars": 8000}])
def test_nothing_is_learnt_from_a_short_request_or_one_with_much_sealed_reasoning(request_has):
    assert calibrated(estimator(), 3000) is not None
    assert calibrated(estimator(), 3000, **request_has) is None


def test_a_clients_image_costs_by_its_size_until_the_provider_would_scale_it_down():
    assert [estimator().images([Image(png(side, side))]) for side in (56, 4000)] == [4 + 3, 1500]
