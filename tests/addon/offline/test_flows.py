import gzip
import io

import pytest
from mitmproxy.http import Request
from mitmproxy.io import FlowWriter
from mitmproxy.test import tflow
from mitmproxy.websocket import WebSocketMessage

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.offline.recordings.reader import read_recording
from pxcache_addon.offline.recordings.recorded import Recorded

BODY = b'{"model": "m", "messages": []}'


def post(body=BODY, status=200):
    flow = tflow.tflow(req=Request.make("POST", "https://llm.test/v1/messages?key=secret", body), resp=True)
    flow.request.timestamp_start = 5
    flow.response.status_code = status
    return flow


def dump(*flows):
    stream = io.BytesIO()
    for flow in flows:
        FlowWriter(stream).add(flow)
    return stream.getvalue()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(data):
        (tmp_path / "file").write_bytes(data)
        return list(read_recording("file"))

    return read


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("encoding", ["identity", "gzip", "br", "zstd"])
def test_only_billed_requests_are_read_and_decoded(read, encoding, pack):
    flow = post()
    flow.request.encode(encoding)
    data = dump(tflow.ttcpflow(), post(b"a=b"), post(status=529), flow)
    assert read(pack(data)) == [Recorded("llm.test", "/v1/messages", BODY, 5, "file:flow 4")]


def test_an_edited_flow_gives_the_clients_own_request(read):
    flow = post()
    flow.backup()
    flow.request.content = b'{"messages": ["rewritten"]}'
    assert [request.body for request in read(dump(flow))] == [BODY]


def test_a_replys_usage_is_kept_unless_an_addon_changed_the_request(read):
    own, edited = post(), post()
    own.response.content = edited.response.content = b'{"usage": {"input_tokens": 5, "cache_read_input_tokens": 70}}'
    edited.backup()
    edited.request.content = b'{"messages": ["rewritten"]}'
    first, second = read(dump(own, edited))
    assert (first.reply.usage.input, first.reply.usage.read, second.reply) == (75, 70, None)


def test_websocket_frames(read):
    create = b'{"type": "response.create", "input": []}'
    flow = tflow.twebsocketflow()
    frames = [(True, b'{"type": "response.cancel"}'), (False, create), (True, create)]
    flow.websocket.messages = [WebSocketMessage(1, from_client, data, 9) for from_client, data in frames]
    assert read(dump(flow)) == [Recorded("example.com", "/ws", create, 9, "file:flow 1:frame 3")]


@pytest.mark.parametrize("kept", [2, 5, 300, -1])
def test_a_torn_last_flow_is_left_out(read, kept):
    assert len(read(dump(post()) + dump(post())[:kept])) == 1


@pytest.mark.parametrize("damage", [b"oops", b"3:abc}", b"16:7:version;2:99#}"])
def test_damage_is_named(read, damage):
    with pytest.raises(UnreadableFile, match="file, flow 2: cut off, damaged"):
        read(dump(post()) + damage + dump(post()))


def test_a_request_whose_body_is_damaged_is_named(tmp_path):
    (tmp_path / "file").write_bytes(dump(post(), post(BODY[:-2])))
    remarks = []
    assert len(list(read_recording(tmp_path / "file", warn=remarks.append))) == 1
    assert "flow 2: the body of this LLM request is missing or is not valid JSON" in remarks[0]
