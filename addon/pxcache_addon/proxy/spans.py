"""Turns events into OpenTelemetry spans by the GenAI conventions. Like events, they hold no prompt text.

OpenTelemetry is an extra and slow to import, so import this module only when `pxcache_otel` is on.
"""

import time
from fnmatch import fnmatchcase

from mitmproxy import http
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from pxcache_addon.proxy.reports import Report
from pxcache_addon.reporting.figures import real_miss
from pxcache_core.diagnostics.event import Event

_Attributes = dict[str, str | int | float | list[str]]

_NS = 10**9
_PROVIDERS_BY_HOST = {
    "*bedrock*": "aws.bedrock",
    "*aiplatform*.googleapis.com": "gcp.vertex_ai",
    "*.openai.azure.com": "azure.ai.openai",
    "*.services.ai.azure.com": "azure.ai.inference",
    "api.deepseek.com": "deepseek",
    "api.groq.com": "groq",
    "api.mistral.ai": "mistral_ai",
    "api.x.ai": "x_ai",
}
_PROVIDERS_BY_FORMAT = {
    "anthropic": "anthropic",
    "chat": "openai",
    "responses": "openai",
    "gemini": "gcp.gemini",
    "converse": "aws.bedrock",
}


class SpanExporter:
    """Sends spans over OTLP/HTTP from a thread of its own, as the standard `OTEL_*` variables say."""

    def __init__(self) -> None:
        resource = Resource.create({SERVICE_NAME: "pxcache"}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = self._provider.get_tracer("pxcache")

    def export(self, report: Report) -> None:
        """Queue the span of one request, under the client's own span if it sent a `traceparent`."""
        event = report.event
        flow = report.flow
        if not event.is_request:
            return
        attributes = _attributes(event) | {"server.port": flow.request.port}
        span = self._tracer.start_span(
            f"{attributes['gen_ai.operation.name']} {event.model}".strip(),
            context=TraceContextTextMapPropagator().extract(flow.request.headers),
            kind=SpanKind.CLIENT,
            attributes=attributes,
            start_time=round(event.time * _NS),
        )
        if event.has_failed:
            span.set_status(StatusCode.ERROR)
        span.end(round(_end_of(flow, event.time) * _NS))

    def close(self) -> None:
        """Send the spans that are still queued."""
        self._provider.shutdown()


def _attributes(event: Event) -> _Attributes:
    usage = event.usage
    known: dict[str, str | int | float | list[str] | None] = {
        "gen_ai.operation.name": "generate_content" if event.format == "gemini" else "chat",
        "gen_ai.provider.name": _provider_name(event),
        "gen_ai.request.model": event.model,
        "gen_ai.conversation.id": event.conversation,
        "gen_ai.usage.input_tokens": usage.input,
        "gen_ai.usage.output_tokens": usage.output,
        "gen_ai.usage.cache_read.input_tokens": usage.read,
        "gen_ai.usage.cache_write.input_tokens": usage.written,
        "server.address": event.host,
        "error.type": _error_type(event),
        "pxcache.event.id": event.id,
        "pxcache.kind": event.kind,
        "pxcache.profile": event.profile,
        "pxcache.tenant": event.tenant,
        **{f"pxcache.tag.{name}": value for name, value in event.tags.items()},
    }
    if event.stop:
        known["gen_ai.response.finish_reasons"] = [event.stop]
    if miss := real_miss(event):
        known["pxcache.miss.cause"] = str(miss.cause)
    if event.bill:
        known["pxcache.billed_usd"] = event.bill.billed_usd
        known["pxcache.saved_usd"] = event.bill.saved_usd
    return {name: value for name, value in known.items() if value is not None and value != ""}


def _provider_name(event: Event) -> str:
    """Return the conventions' name for the host, or else for the vendor whose format it speaks."""
    by_host = (name for pattern, name in _PROVIDERS_BY_HOST.items() if fnmatchcase(event.host, pattern))
    return next(by_host, _PROVIDERS_BY_FORMAT.get(event.format, event.host))


def _error_type(event: Event) -> str | None:
    if not event.has_failed:
        return None
    if event.outcome == "rejected":
        return event.error or str(event.status)
    return event.error or event.outcome


def _end_of(flow: http.HTTPFlow, start: float) -> float:
    """Return when the reply ended. A WebSocket's flow, or one that pxcache copied, does not tell: then return now."""
    if flow.response and flow.response.timestamp_end and flow.response.timestamp_end >= start:
        return flow.response.timestamp_end
    return time.time()
