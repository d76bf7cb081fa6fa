"""Holds the requests of a `pxcache run` to its limits, and says where they broke them."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from pxcache_addon.launch import reasons
from pxcache_addon.launch.background import Outcome
from pxcache_addon.launch.limits import Limits
from pxcache_addon.launch.prediction import PREDICTED
from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.reporting.figures import Amount, real_miss
from pxcache_addon.reporting.plain_text import Row, excerpt_rows, section
from pxcache_addon.reporting.summary import cause_of, counted, kind_of, money, place, tokens
from pxcache_core.catalog.models import CacheRules
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.event import Event
from pxcache_core.prompt.jsonio import Json

_NEW_TEXT = "not in the cache yet"
_ADVICE = {
    Cause.TOO_SHORT: "Caching starts at the model's minimum: test with prompts of their real length.",
    Cause.NO_BREAKPOINT: "Put a cache marker on the last block that later requests repeat.",
    _NEW_TEXT: "Put what requests share ahead of what varies, and any cache marker at its end.",
}


class _Place(NamedTuple):
    """Where and why tokens were not read from the cache."""

    cause: str
    at: str  # the place in the request, or else what is known of it
    is_miss: bool = True


@dataclass
class _Finding:
    title: str
    example: list[Row]  # about one request that had it
    lost: Amount


class Guard:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._sizes: dict[str, int] = {}  # of each request that was judged, by event id
        self._read = 0
        self._is_predicted = False
        self._findings: dict[_Place, _Finding] = {}
        self._unjudged: dict[str, int] = defaultdict(int)  # by reason

    def add(self, report: Report) -> None:
        event, exchange = report.event, report.exchange
        if event.kind not in ("turn", "side", "skipped"):
            return
        if event.bill is None or exchange is None:
            self._unjudged[event.skipped or _failure(event)] += 1
            return
        size = self._sizes[event.id] = event.usage.input or event.bill.billed_tokens
        read = min(event.bill.predicted_read, size) if event.usage.read is None else event.usage.read
        self._read += read
        self._is_predicted |= event.usage.read is None or PREDICTED in event.warnings
        if miss := real_miss(event):
            at, lost = f" at {place(miss.place)}" if miss.place else "", Amount.of(miss.lost_tokens, miss.lost_usd)
            self._note(_Place(miss.cause, at or miss.detail), cause_of(miss) + at, lost, report, miss.advice)
        elif size > read:
            reason = _why_unread(event, size, exchange.model.cache)
            where, title = _Place(reason, event.model, is_miss=False), f"{reason}, with {event.model}"
            self._note(where, title, Amount.of(size - read, None), report, _ADVICE[reason])

    def outcome(self, status: Json, environ: Mapping[str, str]) -> Outcome:
        aside = [f"{counted(count, 'request')} not checked: {why}" for why, count in self._unjudged.items()]
        if not self._sizes:
            why = aside or reasons.for_no_traffic(status, environ)
            return Outcome("FAILED: no LLM request was answered, so the limits could not be checked", why, False)
        size, least = max(sum(self._sizes.values()), 1), self._limits.least_hit_rate or 0
        rate = self._read / size
        misses = {where: found for where, found in self._findings.items() if where.is_miss}
        forbidden = {where: found for where, found in misses.items() if where.cause in self._limits.forbidden_causes}
        broken = [f"the hit rate is below {_rate(least)}"] * (rate < least)
        broken += [f"{counted(_sum(forbidden).requests, 'miss')} of a forbidden cause"] * bool(forbidden)
        figures = (
            f"FAILED: {' and '.join(broken)}" if broken else "passed",
            counted(len(self._sizes), "request"),
            f"{'predicted ' * self._is_predicted}cache hit {_rate(rate)}",
            counted(_sum(misses).requests, "miss"),
        )
        rate_without_misses = rate + _sum(misses).tokens / size
        shown = forbidden if rate >= least else misses if rate_without_misses >= least else self._findings
        return Outcome(" | ".join(figures), [*_lines(shown), *aside], not broken)

    def _note(self, where: _Place, title: str, lost: Amount, report: Report, advice: str) -> None:
        """Add to a place's loss. Its example is the first miss, or else the last request, as a first one is cold."""
        found = self._findings.setdefault(where, _Finding(title, [], Amount()))
        found.lost += lost
        if not (where.is_miss and found.example):
            found.example = [*self._described(report, "first" if where.is_miss else "last"), ("advice", advice)]

    def _described(self, report: Report, label: str) -> Iterator[Row]:
        event, detail = report.event, report.diagnosis and report.diagnosis.detail
        about = kind_of(event), event.model, *(f"{name}={value}" for name, value in event.tags.items())
        yield label, f"request {len(self._sizes)} ({', '.join(about)}), id {event.id}"
        if self._limits.show_text and detail and event.miss and event.miss.place:
            yield from excerpt_rows(detail.miss_excerpt or detail.excerpt, "was", "now")


def _why_unread(event: Event, size: int, rules: CacheRules) -> str:
    """Return why a request that had no miss was not read whole."""
    if size < rules.minimum:
        return Cause.TOO_SHORT
    is_unmarked = rules.kind == "explicit" and event.usage.read == event.usage.written == 0
    return Cause.NO_BREAKPOINT if is_unmarked else _NEW_TEXT


def _failure(event: Event) -> str:
    return "it was not diagnosed" if event.outcome == "ok" else f"{event.outcome} ({event.status or 'no reply'})"


def _sum(findings: Mapping[_Place, _Finding]) -> Amount:
    return sum((found.lost for found in findings.values()), Amount())


def _rate(share: float) -> str:
    """Format a share, rounded down so that one which is too low never reads as its limit."""
    return f"{math.floor(round(share * 1000, 6)) / 10:g}%"


def _lines(findings: Mapping[_Place, _Finding]) -> Iterator[str]:
    """Yield a few lines on each place: misses first, and the largest loss first."""
    for where in sorted(findings, key=lambda where: (where.is_miss, findings[where].lost.tokens), reverse=True):
        lost = findings[where].lost
        price = "" if lost.usd is None else f", {money(lost)}"
        cost = f"{counted(lost.requests, 'miss' if where.is_miss else 'request')}, {tokens(lost.tokens)} tokens{price}"
        yield from section(f"{findings[where].title}: {cost}", findings[where].example).split("\n")
