import base64
import gzip
import json
import subprocess
import sys

import pytest

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.offline.recordings.reader import read_recording
from pxcache_addon.offline.recordings.recorded import Recorded

BODIES = [
    {"model": "m", "system": "s", "messages": [{"role": "user", "content": "café"}]},
    {"model": "m", "input": "\ud83d", "seed": 2**70},
    {"contents": [{"parts": [{"text": "hi"}]}]},
    {"max_tokens": 9, "system": "s", "messages": []},
]
MARKER = {"cache_control": {"type": "ephemeral"}}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        (tmp_path / "file").write_bytes(data)
        return list(read_recording("file"))

    return read


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    ("data", "last_source"),
    [
        ("\n".join(map(json.dumps, BODIES)).encode(), "file:4"),
        (gzip.compress(json.dumps(BODIES, indent=1).encode("utf-16")), "file:1:item 4"),
    ],
    ids=["lines", "array"],
)
def test_bodies(read, data, last_source):
    requests = read(data)
    assert [json.loads(request.body) for request in requests] == BODIES
    assert requests[-1] == Recorded("", "", requests[-1].body, None, last_source)


def test_a_conversation_gives_a_request_for_each_user_message(read):
    messages = [
        {"role": "user", "content": [text("one") | MARKER]},
        {"role": "assistant", "content": "two"},
        {"role": "user", "content": [text("three"), text("four")]},
    ]
    first, second = read({"system": "rules", "tools": [{"name": "t"}], "messages": messages, "times": [0, 4.5]})
    assert json.loads(first.body)["messages"] == messages[:1]
    assert (first.at, second.at, second.source) == (0, 4.5, "file:1:message 3")
    assert json.loads(second.body) == {
        "tools": [{"name": "t"}],
        "system": [text("rules") | MARKER],
        "messages": [
            {"role": "user", "content": [text("one")]},
            {"role": "assistant", "content": [text("two")]},
            {"role": "user", "content": [text("three"), text("four") | MARKER]},
        ],
    }


def test_an_empty_system_prompt_and_tool_list_are_left_out(read):
    (request,) = read({"system": "", "tools": [], "messages": [{"role": "user", "content": "hi"}]})
    assert (list(json.loads(request.body)), request.at) == (["messages"], None)


def test_har(read):
    def entry(posted, status=200):
        request = {"method": "POST", "url": "https://llm.test:8443/v1/x?key=secret", "postData": posted}
        return {"startedDateTime": "1970-01-01T01:00:05.5+01:00", "request": request, "response": {"status": status}}

    body, frame = '{"input": "é"}', '{"type": "response.create"}'
    frames = [{"type": kind, "time": 7, "data": frame} for kind in ("receive", "send")]
    entries = [
        entry({"text": body}),
        entry({"text": body}, status=429),
        entry({"text": "a=b"}, status="200"),
        entry({"text": base64.b64encode(body.encode()).decode(), "encoding": "base64"}),
        {"request": {"method": "GET", "url": "wss://llm.test/ws"}, "_webSocketMessages": frames},
    ]
    assert read({"log": {"entries": entries}}) == [
        Recorded("llm.test", "/v1/x", body.encode(), 5.5, "file:entry 1"),
        Recorded("llm.test", "/v1/x", body.encode(), 5.5, "file:entry 4"),
        Recorded("llm.test", "/ws", frame.encode(), 7, "file:entry 5:frame 2"),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "file: the file is empty"),
        (b'{"input": ""}\n{"name": "x"}', "file, line 2: expected a request body"),
        (b'{\n "input": "",\n}', "file, line ., column .*: not valid JSON"),
        ([{"input": ""}, 3], "line 1, item 2: expected a request body"),
        ({"log": {"entries": [{}]}}, "entry 1: Object missing required field `request`"),
        ({"system": "", "messages": [{"role": "user", "content": 3}]}, r"got `int` - at `..messages.0..content`"),
        ({"system": "", "messages": [{"role": "User", "content": "a"}]}, r"value 'User' - at `..messages.0..role`"),
        ({"type": "User", "uuid": "u", "parentUuid": None, "message": {}}, "or \"assistant\", not 'User'"),
        ({"messages": [{"role": "user", "content": "a"}], "times": ["nan"]}, "the time 'nan' is neither"),
        ({"messages": [], "times": [1]}, "each of the 0 user messages, but has 1"),
        ({"messages": [{"role": "user", "content": "a"}], "times": ["1/2/24"]}, "the time '1/2/24' is neither"),
        ({"type": "user", "uuid": "u", "parentUuid": None}, 'line 1: "message" must be an object'),
    ],
)
def test_bad_records_are_named(read, content, message):
    with pytest.raises(UnreadableFile, match=message):
        read(content)


def test_json_is_read_from_a_pipe_without_mitmproxy():
    program = """
import sys
from pxcache_addon.offline.recordings.reader import read_recording
print([request.source for request in read_recording("-")], "mitmproxy" in sys.modules)
"""
    output = subprocess.check_output([sys.executable, "-c", program], input='{"input": ""}', text=True)
    assert output == "['standard input:1'] False\n"


@pytest.mark.parametrize("time", [1_700_000_000, "1700000000", 1_700_000_000_000, "2023-11-14T22:13:20Z"])
def test_a_time_is_read_in_seconds_milliseconds_or_as_a_date(read, time):
    (request,) = read({"messages": [{"role": "user", "content": "hi"}], "times": [time]})
    assert (request.at, request.path) == (1_700_000_000, "/v1/messages")


def test_a_misspelt_method_does_not_drop_a_request_silently(read):
    def archive(method):
        request = {"method": method, "url": "https://h/v1/responses", "postData": {"text": '{"input": "hi"}'}}
        return {"log": {"entries": [{"request": request}]}}

    assert len(read(archive(" post "))) == 1
    with pytest.raises(UnreadableFile, match=r"entry 1: 'POST\.' is not an HTTP method"):
        read(archive("POST."))
