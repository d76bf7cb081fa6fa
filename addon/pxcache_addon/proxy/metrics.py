"""Counts events and pxcache's own delay for Prometheus.

The counts are plain numbers until they are scraped, so a proxy that nobody scrapes does not load Prometheus's library.
"""

import threading
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from pxcache_addon.proxy.reports import Report
from pxcache_addon.proxy.service import Service
from pxcache_addon.reporting.figures import Figures, figures_of
from pxcache_core.catalog.models import CacheRules
from pxcache_core.conversation.exchange import Fallback
from pxcache_core.costs.prices import units
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.event import Event
from pxcache_core.prompt.usage import Usage

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry, Metric

_MOST_MODELS = 30  # clients choose these names
_LONGEST_MODEL = 64
_OTHER_MODEL = "other"
_UNREAD = "unread"  # a fallback that has no exchange
_DELAY_BUCKETS_S = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0)

# Each counter's description and labels.
_COUNTERS: dict[str, tuple[str, list[str]]] = {
    "requests": ("LLM requests, pxcache's own included.", ["kind", "outcome", "model"]),
    "tokens": ("Tokens that providers reported.", ["kind", "model"]),
    "cost_usd": ("What was billed, at list prices.", ["kind", "model"]),
    "direct_cost_usd": ("What the input would have cost without pxcache.", []),
    "reread_cost_usd": ("What it cost that agents fetched hidden text again.", []),
    "misses": ("Cache misses.", ["cause"]),
    "miss_cost_usd": ("What cache misses lost.", ["cause"]),
    "renewals": ("Requests that kept a cache entry warm.", []),
    "renewal_cost_usd": ("What renewals were billed.", []),
    "renewal_recovered_usd": ("What the misses that renewals prevented would have lost.", []),
    "fallbacks": ("Requests whose new blocks had to go as they came.", ["reason"]),
}


class Metrics:
    """This process's metrics. They are counted on the thread that makes reports, and may be scraped on any."""

    name = "pxcache-metrics"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._lock = threading.Lock()
        self._models: set[str] = set()
        self._series: dict[str, dict[tuple[str, ...], float]] = {name: defaultdict(float) for name in _COUNTERS}
        self._net_saving_usd = 0.0
        self._delays = [0] * (len(_DELAY_BUCKETS_S) + 1)  # the number in each bucket, and beyond the last
        self._delay_sum_s = 0.0
        self._start_at_zero()
        service.events.listen(self._count)

    @cached_property
    def registry(self) -> "CollectorRegistry":
        from prometheus_client import CollectorRegistry, ProcessCollector

        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)
        return registry

    def collect(self) -> list["Metric"]:
        """Return the metrics as they stand. The registry calls this at each scrape."""
        with self._lock:
            return list(self._families())

    def _families(self) -> Iterator["Metric"]:
        from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

        for name, (description, labels) in _COUNTERS.items():
            family = CounterMetricFamily(f"pxcache_{name}", description, labels=labels)
            for values, total in self._series[name].items():
                family.add_metric(values, total)
            yield family
        yield GaugeMetricFamily(
            "pxcache_net_saving_usd", "The saving since the start, less re-reads.", self._net_saving_usd
        )
        bounds = [*map(str, _DELAY_BUCKETS_S), "+Inf"]
        yield HistogramMetricFamily(
            "pxcache_added_delay_seconds",
            "The time from a request's last byte until pxcache lets it go.",
            buckets=list(zip(bounds, accumulate(self._delays), strict=True)),
            sum_value=self._delay_sum_s,
        )

    def _add(self, name: str, amount: float | None, *labels: str) -> None:
        self._series[name][labels] += max(amount or 0, 0)  # a counter never falls

    def _start_at_zero(self) -> None:
        """Create the series that alerts watch, since `rate` overlooks one that first appears at 1."""
        for name, (_, labels) in _COUNTERS.items():
            if not labels:
                self._add(name, 0)
        self._add("requests", 0, "turn", "ok", _OTHER_MODEL)
        for reason in (*Fallback, _UNREAD):
            self._add("fallbacks", 0, reason)
        for cause in Cause:
            if cause is not Cause.EPOCH:
                self._add("misses", 0, cause)
                self._add("miss_cost_usd", 0, cause)

    def _count(self, report: Report) -> None:
        event = report.event
        if not event.is_request:
            return
        figures = figures_of(event)
        model = self._service.engine.models.find(event.host, event.model)
        with self._lock:
            label = self._model_label(event, model.name)
            self._count_request(report, figures, label)
            if event.bill and event.bill.billed_usd is not None:
                self._count_money(event.usage, figures, model.cache, label)
            if report.delay_s is not None:
                self._delays[bisect_left(_DELAY_BUCKETS_S, report.delay_s)] += 1
                self._delay_sum_s += report.delay_s

    def _count_request(self, report: Report, figures: Figures, model: str) -> None:
        event = report.event
        self._add("requests", 1, event.kind, event.outcome, model)
        for kind, tokens in _tokens_by_kind(event.usage).items():
            self._add("tokens", tokens, kind, model)
        for cause, lost in figures.causes.items():
            self._add("misses", lost.requests, cause)
            self._add("miss_cost_usd", lost.usd, cause)
        if event.kind == "keep_alive":
            self._add("renewals", 1)
        if event.kind == "skipped":
            self._add("fallbacks", 1, _UNREAD)
        elif report.exchange and report.exchange.fallback:
            self._add("fallbacks", 1, report.exchange.fallback)

    def _count_money(self, usage: Usage, figures: Figures, rules: CacheRules, model: str) -> None:
        for kind, share in _shares_of_input_cost(usage, rules).items():
            self._add("cost_usd", (figures.billed.usd or 0) * share, kind, model)
        self._add("cost_usd", figures.output.usd, "output", model)
        self._add("direct_cost_usd", figures.direct.usd)
        self._add("reread_cost_usd", figures.all_rereads.usd)
        self._add("renewal_cost_usd", figures.renewals.usd)
        self._add("renewal_recovered_usd", figures.recovered.usd)
        self._net_saving_usd += figures.saved_after_rereads_usd or 0

    def _model_label(self, event: Event, name: str) -> str:
        """Return the model's name if it is among the first that a provider accepted, so that labels stay few."""
        if event.outcome == "ok" and 0 < len(name) <= _LONGEST_MODEL and len(self._models) < _MOST_MODELS:
            self._models.add(name)
        return name if name in self._models else _OTHER_MODEL


def _tokens_by_kind(usage: Usage) -> Counter[str]:
    """Return the tokens of all of a reply's passes. Input that is not said to be cached is fresh."""
    tokens = Counter(output=usage.output or 0)
    for counts in usage.passes or [usage]:
        read = counts.read or 0
        written = counts.written or 0
        tokens.update(fresh=max((counts.input or 0) - read - written, 0), read=read, written=written)
    return +tokens


def _shares_of_input_cost(usage: Usage, rules: CacheRules) -> dict[str, float]:
    """Return each kind of token's share of the input's cost; all is `estimated` if the reply gave no cache figure."""
    whole = sum(units(counts, rules) for counts in usage.passes or [usage])
    if usage.read is None or not whole:
        return {"estimated": 1}
    tokens = _tokens_by_kind(usage)
    fresh = tokens["fresh"] / whole
    read = tokens["read"] * rules.read / whole
    return {"fresh": fresh, "read": read, "written": max(1 - fresh - read, 0)}
