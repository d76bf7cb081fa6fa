"""Counts events and pxcache's own delay for Prometheus."""

import time
from collections import Counter as Sums

from mitmproxy import http
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.proxy.service import Service
from pxcache_addon.reporting.figures import real_miss
from pxcache_core.catalog.models import CacheRules
from pxcache_core.conversation.exchange import Fallback
from pxcache_core.costs.prices import units
from pxcache_core.diagnostics.billing import Bill
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.event import Event
from pxcache_core.prompt.usage import Usage

_MOST_MODELS, _LONGEST_MODEL = 30, 64  # clients choose these names
_OTHER_MODEL = "other"
_UNREAD = "unread"  # a fallback that has no exchange
_DELAY_BUCKETS_S = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)


class Metrics:
    """Holds this process's metrics. Its hooks must run after those that rewrite a request."""

    name = "pxcache-metrics"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._models: set[str] = set()
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, summary: str, *labels: str) -> Counter:
            return Counter(f"pxcache_{name}", summary, labels, registry=registry)

        self._requests = counter("requests", "LLM requests, pxcache's own included.", "kind", "outcome", "model")
        self._tokens = counter("tokens", "Tokens that providers reported.", "kind", "model")
        self._cost = counter("cost_usd", "What was billed, at list prices.", "kind", "model")
        self._direct_cost = counter("direct_cost_usd", "What the input would have cost without pxcache.")
        self._reread_cost = counter("reread_cost_usd", "What it cost that agents fetched hidden text again.")
        self._saving = Gauge("pxcache_net_saving_usd", "The saving since the start, less re-reads.", registry=registry)
        self._misses = counter("misses", "Cache misses.", "cause")
        self._miss_cost = counter("miss_cost_usd", "What cache misses lost.", "cause")
        self._renewals = counter("renewals", "Requests that kept a cache entry warm.")
        self._renewal_cost = counter("renewal_cost_usd", "What renewals were billed.")
        self._recovered = counter("renewal_recovered_usd", "What the misses that renewals prevented would have lost.")
        self._fallbacks = counter("fallbacks", "Requests whose new blocks had to go as they came.", "reason")
        self._delay = Histogram(
            "pxcache_added_delay_seconds",
            "The time from a request's last byte until pxcache lets it go.",
            buckets=_DELAY_BUCKETS_S,
            registry=registry,
        )
        self._start_at_zero()
        service.events.immediate.append(self._count)

    def _start_at_zero(self) -> None:
        """Create the series that alerts watch, since `rate` overlooks one that first appears at 1."""
        self._requests.labels("turn", "ok", _OTHER_MODEL)
        for reason in (*Fallback, _UNREAD):
            self._fallbacks.labels(reason)
        for cause in Cause:
            if cause is not Cause.EPOCH:
                self._misses.labels(cause)
                self._miss_cost.labels(cause)

    def request(self, flow: http.HTTPFlow) -> None:
        if flow.request.method == "POST" and not flow.is_replay and self._is_llm_call(flow):
            self._delay.observe(time.time() - (flow.request.timestamp_end or time.time()))

    def websocket_message(self, flow: http.HTTPFlow) -> None:
        message = flow.websocket.messages[-1] if flow.websocket else None
        if message and message.from_client and not message.injected and self._is_llm_call(flow):
            self._delay.observe(time.time() - message.timestamp)

    def _is_llm_call(self, flow: http.HTTPFlow) -> bool:
        return flow.live and self._service.route(flow) is not None

    def _count(self, report: Report) -> None:
        event = report.event
        if not event.is_request:
            return
        model = self._model_label(event)
        self._requests.labels(event.kind, event.outcome, model).inc()
        for kind, tokens in _tokens_by_kind(event.usage).items():
            self._tokens.labels(kind, model).inc(tokens)
        if miss := real_miss(event):
            self._misses.labels(miss.cause).inc()
            self._miss_cost.labels(miss.cause).inc(max(miss.lost_usd or 0, 0))
        if reason := _UNREAD if event.kind == "skipped" else report.exchange and report.exchange.fallback:
            self._fallbacks.labels(reason).inc()
        self._renewals.inc(event.kind == "keep_alive")
        if event.bill:
            self._count_money(event, event.bill, model)

    def _count_money(self, event: Event, bill: Bill, model: str) -> None:
        if bill.billed_usd is None:
            return
        rules = self._service.engine.models.find(event.host, event.model).cache
        for kind, share in _shares_of_input_cost(event.usage, rules).items():
            self._cost.labels(kind, model).inc(bill.billed_usd * share)
        self._cost.labels("output", model).inc(bill.output_usd or 0)
        rereads = sum(one.usd or 0 for one in event.rereads)
        self._reread_cost.inc(rereads)
        self._direct_cost.inc(bill.direct_usd or 0)
        self._saving.inc((bill.saved_usd or 0) - rereads)
        self._recovered.inc(bill.recovered_usd or 0)
        if event.kind == "keep_alive":
            self._renewal_cost.inc(bill.billed_usd)

    def _model_label(self, event: Event) -> str:
        """Return the model's name if it is among the first that a provider accepted, so that labels stay few."""
        name = self._service.engine.models.find(event.host, event.model).name
        if event.outcome == "ok" and 0 < len(name) <= _LONGEST_MODEL and len(self._models) < _MOST_MODELS:
            self._models.add(name)
        return name if name in self._models else _OTHER_MODEL


def _tokens_by_kind(usage: Usage) -> Sums[str]:
    """Return the tokens of all of a reply's passes. Input that is not said to be cached is fresh."""
    sums = Sums(output=usage.output or 0)
    for counts in usage.passes or [usage]:
        read, written = counts.read or 0, counts.written or 0
        sums.update(fresh=max((counts.input or 0) - read - written, 0), read=read, written=written)
    return +sums


def _shares_of_input_cost(usage: Usage, rules: CacheRules) -> dict[str, float]:
    """Return each kind of token's share of the input's cost; all is `estimated` if the reply gave no cache figure."""
    whole = sum(units(counts, rules) for counts in usage.passes or [usage])
    if usage.read is None or not whole:
        return {"estimated": 1}
    tokens = _tokens_by_kind(usage)
    fresh, read = tokens["fresh"] / whole, tokens["read"] * rules.read / whole
    return {"fresh": fresh, "read": read, "written": max(1 - fresh - read, 0)}
