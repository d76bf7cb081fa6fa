"""Spans, as an OTLP collector on loopback receives them."""

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes as gen_ai

from pxcache_addon.demo.server import Handler, LoopbackServer
from tests.fakes.clients import KEY
from tests.fakes.conversation import render
from tests.fakes.proxy import ProxyExited
from tests.fakes.rereading import CACHEABLE
from tests.fakes.script import Reply, Status

TRACE = "ab" * 16
PARENT = "cd" * 8


class Collecting(Handler):
    def do_POST(self):
        self.server.bodies.append(self.read_body())
        self.send_whole(200, {}, b"")


@pytest.fixture
def collector(cleanup):
    server = cleanup.enter_context(LoopbackServer(Collecting))
    server.bodies = []
    return server


def spans_in(bodies):
    exports = [ExportTraceServiceRequest.FromString(body) for body in bodies]
    return [
        span for one in exports for part in one.resource_spans for scope in part.scope_spans for span in scope.spans
    ]


def attributes(span):
    return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in span.attributes}


def test_each_request_has_a_span_without_its_text(start_proxy, connect, provider, collector):
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}", "NO_PROXY": "*"}
    proxy = start_proxy(pxcache_otel=True, env=endpoint)
    clients = connect(proxy)
    talk = CACHEABLE.user("marmalade")
    provider.queue(Reply("quince"), Status(429, headers={"retry-after": "1"}))
    headers = {"traceparent": f"00-{TRACE}-{PARENT}-01", "x-api-key": KEY}
    clients.post(render(talk, "anthropic", markers=True), headers=headers)
    clients.post(render(talk, "gemini"))
    proxy.stop()  # which sends the spans that are queued

    answered, refused = sorted(spans_in(collector.bodies), key=lambda span: span.start_time_unix_nano)
    usage = provider.requests[0].response["usage"]
    assert (answered.name, answered.kind) == ("chat claude-fable-5", trace_pb2.Span.SPAN_KIND_CLIENT)
    assert (answered.trace_id.hex(), answered.parent_span_id.hex()) == (TRACE, PARENT)
    assert answered.start_time_unix_nano < answered.end_time_unix_nano < refused.start_time_unix_nano
    assert (
        attributes(answered).items()
        >= {
            gen_ai.GEN_AI_OPERATION_NAME: "chat",
            gen_ai.GEN_AI_PROVIDER_NAME: "anthropic",
            gen_ai.GEN_AI_REQUEST_MODEL: "claude-fable-5",
            gen_ai.GEN_AI_USAGE_INPUT_TOKENS: provider.requests[0].usage.total,
            gen_ai.GEN_AI_USAGE_OUTPUT_TOKENS: usage["output_tokens"],
            "gen_ai.usage.cache_write.input_tokens": usage["cache_creation_input_tokens"],
            gen_ai.GEN_AI_USAGE_CACHE_READ_INPUT_TOKENS: 0,
        }.items()
    )
    assert refused.status.code == trace_pb2.Status.STATUS_CODE_ERROR
    assert attributes(refused)[gen_ai.GEN_AI_OPERATION_NAME] == "generate_content"
    assert "error.type" in attributes(refused)
    assert not any(text.encode() in body for text in ("marmalade", "quince", KEY) for body in collector.bodies)


def test_a_missing_extra_is_named(start_proxy, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import sys\nsys.modules['opentelemetry'] = None\n")
    with pytest.raises(ProxyExited, match=r"pxcache_otel needs the extra otel") as exited:
        start_proxy(pxcache_otel=True, env={"PYTHONPATH": str(tmp_path)})
    assert "Traceback" not in str(exited.value)
