import base64
import difflib
import io
import os
import re
import subprocess
from functools import cache

import pytest
from msgspec import structs
from PIL import Image

from pxcache_addon.providers.legibility import Score, table_entry
from pxcache_core.catalog import tables
from pxcache_core.catalog.models import ModelTable
from tests.fakes.conversation import FORMATS
from tests.fakes.provider import FakeProvider
from tests.fakes.script import Reply, Status

SMALL_PAGES = '[models."reader-*"]\nprice = 3\nvision = { width = 728, height = 84, patch = 28 }\n'


@cache
def recognise(tesseract, png):
    page, enlarged = Image.open(io.BytesIO(png)).convert("L"), io.BytesIO()
    page.resize((page.width * 3, page.height * 3), Image.Resampling.BICUBIC).save(enlarged, "PNG")
    one_thread = os.environ | {"OMP_THREAD_LIMIT": "1"}
    command = [tesseract, "-", "-", "--psm", "6"]
    return subprocess.run(command, input=enlarged.getvalue(), capture_output=True, env=one_thread).stdout.decode()


@pytest.fixture
def reader(program):
    """A model that reads the page with Tesseract, and looks each name up in what it read."""
    tesseract = program("tesseract")

    def answer(exchange):
        seen = recognise(tesseract, base64.b64decode(re.search(rb"iVBOR[\w+/=]+", exchange.raw)[0]))
        values = dict(re.findall(r'(\w+)=["“”](\w+)', "".join(seen.split())))
        names = exchange.blocks[-1].text.split("\n")[1:]
        near = ((name, match) for name in names for match in difflib.get_close_matches(name, values, 1))
        return Reply("\n".join(f"{name} = {values[match]}" for name, match in near) or "I cannot read it.")

    return answer


@pytest.fixture
def measure(pxcache, state):
    state.folder.mkdir()
    (state.folder / "models.toml").write_text(SMALL_PAGES)

    def measure(provider, *options, status=0):
        common = "legibility", "--model", "reader-1", "--base-url", provider.url, "--pages", 1, "--seed", 1
        return pxcache(*common, *options, status=status)

    return measure


@pytest.mark.parametrize("wire_format", FORMATS)
def test_a_reader_of_large_type_gets_the_entry_for_large_type(measure, reader, state, monkeypatch, wire_format):
    monkeypatch.setenv("READER_KEY", "made-up-key")
    with FakeProvider(reader) as provider:
        out = measure(provider, "--format", wire_format, "--key-env", "READER_KEY", "--min-recall", 0.4).output
    assert [sent.format.name for sent in provider.requests] == [wire_format] * 2
    assert any("made-up-key" in value for value in provider.requests[0].headers.values())
    assert "made-up-key" not in out
    model = ModelTable(SMALL_PAGES + out[out.index("[models.") :]).find("", "reader-1")
    assert (model.vision.font, model.vision.reading_published, model.vision.width, model.price) == (
        "14px",
        True,
        728,
        3,
    )


@pytest.mark.parametrize("reply", [Reply("No idea."), Reply(stop="refusal")])
def test_a_model_that_reads_nothing_gets_no_entry(measure, reply):
    with FakeProvider(lambda _: reply) as provider:
        out = measure(provider, status=1).stdout
    assert "0 of 10" in out
    assert "keep this model on text" in out


def test_the_question_does_not_give_the_answers_away(measure):
    with FakeProvider(lambda exchange: Reply(exchange.blocks[-1].text)) as provider:
        assert measure(provider, "--json", status=1).stdout.count('"exact": 0,') == 2


def test_a_refused_request_is_an_error_and_not_a_score(measure):
    with FakeProvider([Status(400, "This model takes no images")]) as provider:
        assert "takes no images" in measure(provider, status=2).output


def test_the_entry_keeps_all_else_that_is_known_of_the_model():
    shipped = ModelTable()
    for pattern in [*tables.load("models.toml")["models"], "unlisted"]:
        name = re.sub(r"\[(.).*?\]", r"\1", pattern).replace("*", "x")
        before = shipped.find("", name)
        after = ModelTable(table_entry(before, Score("14px"))).find("", name)
        assert structs.replace(after, vision=before.vision) == before
        assert (after.vision.font, after.vision.reading_published) == ("14px", True)
