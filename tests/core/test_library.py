import json
import re
from pathlib import Path

import pytest

from pxcache_core import MemoryLedger, Unreadable, render, transform
from tests.fakes import conversation
from tests.fakes.judge import Judge
from tests.fakes.work import START, busy, log, read, run, source

TWICE = read(read(START, "a.py", source(1)), "a.py", source(1))
BUILT = run(START, "make", log(1, 150))


def body(talk, wire_format="anthropic"):
    return conversation.render(talk, wire_format).body


def test_the_documented_examples_run(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/library.md").read_text(encoding="utf-8")
    examples = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    assert len(examples) == 4
    exec("\n".join(examples), {})


@pytest.mark.parametrize("wire_format", conversation.FORMATS)
@pytest.mark.parametrize("url", ["", "https://{0.host}/", "https://{0.host}{0.path}"])
def test_a_conversation_is_rewritten_and_accounted_for(wire_format, url):
    ledger, judge = MemoryLedger(), Judge()
    for now, (talk, profile) in enumerate([(TWICE, "lossless"), (busy(TWICE, 1), "observe")]):
        request = conversation.render(talk, wire_format, stream=True)
        sent = transform(request.raw, ledger, now=now, url=url.format(request), profile=profile)
        seen = judge.ask(request.path, sent.body)
        event = sent.settle(b"".join(seen.format.frames(seen.events)))
        assert seen.results[1].startswith("[pxcache: this result is identical")
        assert (event["format"], event["usage"]["input"]) == (wire_format, seen.usage.total)


def test_bytes_text_and_a_dict_are_one_request():
    ledger, text = MemoryLedger(), json.dumps(body(TWICE), indent=1)
    assert len({transform(given, ledger, now=0).body for given in (body(TWICE), text, text.encode())}) == 1


def test_a_refused_request_is_retracted_once():
    sent = transform(body(TWICE), MemoryLedger(), now=0)
    assert sent.retract(529) is None
    again = sent.retract(400)
    assert (sent.changed, again.changed) == (True, False)
    assert again.retract(400) is None


def test_the_pages_are_those_of_render_and_follow_the_model_table():
    models = '[models."claude-fable-5".vision]\nheight = 280'
    sent = transform(body(BUILT), MemoryLedger(), now=0, url="https://api.anthropic.com", models=models)
    pages = [picture.data for picture in Judge().ask("/v1/messages", sent.body).blocks[-1].pictures]
    assert pages == render(log(1, 150), "claude-fable-5", models=models).pages
    assert pages != render(log(1, 150), "claude-fable-5").pages


@pytest.mark.parametrize("given", [b"", b"{", "[]", {"prompt": "Hi"}, {"messages": 3}, {"messages": [{1, 2}]}, None])
def test_what_is_no_request_is_unreadable(given):
    with pytest.raises(Unreadable):
        transform(given, MemoryLedger(), now=0)


def test_a_bad_option_is_a_value_error():
    with pytest.raises(ValueError, match="there is no option windows"):
        transform(body(START), MemoryLedger(), now=0, windows=3)
