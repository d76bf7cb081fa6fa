"""The summary that `pxcache run` prints at its end."""

import time
from collections import deque
from collections.abc import Mapping

from pxcache_addon.launch import reasons
from pxcache_addon.launch.background import Outcome
from pxcache_addon.reporting.figures import Breakdown as Report
from pxcache_addon.reporting.figures import Figures as Totals
from pxcache_addon.reporting.figures import Missed
from pxcache_addon.reporting.hidden import Hidden
from pxcache_addon.reporting.quota import describe_quota
from pxcache_addon.reporting.summary import cause_of, counted, dollars, money, percent, tokens
from pxcache_core.diagnostics.event import Event
from pxcache_core.prompt.jsonio import Json
from pxcache_core.prompt.usage import Quota

_MOST_MISSES = 3
_MOST_WARNINGS = 3
_EXPLAINED_EVENTS = 10


class Tally:
    def __init__(self) -> None:
        self._report = Report(most_misses=_MOST_MISSES)
        self._hidden = Hidden()
        self._warnings: dict[str, None] = {}
        self._quotas: dict[str, list[Quota]] = {}  # by host
        self._latest: deque[Event] = deque(maxlen=_EXPLAINED_EVENTS)

    def add(self, event: Event) -> None:
        self._report.add(event)
        self._hidden.add(event)
        self._latest.append(event)
        if event.quota:
            self._quotas[event.host] = event.quota
        if len(self._warnings) < _MOST_WARNINGS:
            self._warnings |= dict.fromkeys(event.warnings)

    def outcome(self, status: Json, environ: Mapping[str, str]) -> Outcome:
        total = self._report.total
        if not total.requests:
            return Outcome("no LLM request came through", reasons.for_no_traffic(status, environ))
        remarks = [*map(_miss, self._report.misses), *(f"warning: {warning}" for warning in self._warnings)]
        if hidden := self._hidden.in_words():
            remarks.append(f"hidden from the model: {hidden}; `pxcache inspect --show-text` shows what it got")
        if (rereads := total.all_rereads).requests:
            remarks.append(f"{counted(rereads.requests, 're-read')} of hidden text cost {dollars(rereads.usd)}")
        if total.renewals.requests:
            spent, recovered, net = money(total.renewals), money(total.recovered), dollars(total.renewals_net_usd)
            remarks.append(
                f"{counted(total.renewals.requests, 'renewal')}: spent {spent}, recovered {recovered}, net {net}"
            )
        remarks += (f"quota at {host}: {describe_quota(quota, time.time())}" for host, quota in self._quotas.items())
        if (total.saved_share or 0) <= 0:
            remarks += reasons.for_no_saving(self._latest)
        return Outcome(headline(total), remarks)


def headline(total: Totals) -> str:
    troubles = {"failed": total.failed, "passed on unread": total.skipped}
    listed = ", ".join(f"{count:,} {what}" for what, count in troubles.items() if count)
    requests = counted(total.requests, "request") + (f" ({listed})" if listed else "")
    if not total.billed.requests:
        return requests
    return f"{requests} | cache hit {percent(total.hit_rate)} | {counted(total.lost.requests, 'miss')} | {_net(total)}"


def _net(total: Totals) -> str:
    about, share = "~" * bool(total.saved_estimated.requests), percent(total.saved_share)
    if total.saved.usd is None:
        return f"net saving {about}{share} of the input bill, price unknown"
    whole = "" if total.saved_share_of_whole is None else f", or {percent(total.saved_share_of_whole)} with output"
    return f"net saving {about}{money(total.saved)} of {money(total.direct)} ({share}{whole})"


def _miss(missed: Missed) -> str:
    miss = missed.miss
    lost = f"{tokens(miss.lost_tokens)} tokens" if miss.lost_usd is None else dollars(miss.lost_usd)
    return f"miss at turn {missed.turn}: {cause_of(miss)}, lost {lost}; see `pxcache inspect {missed.id}`"
