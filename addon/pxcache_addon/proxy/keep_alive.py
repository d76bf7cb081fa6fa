"""Renews an idle conversation's cache, while that costs less than losing it. Credentials stay in memory."""

import asyncio
import contextlib
import time
from functools import partial

from mitmproxy import http

from pxcache_addon.proxy import outbound
from pxcache_addon.proxy.audience import Report
from pxcache_addon.proxy.service import Service, new_id
from pxcache_addon.proxy.tee import Tee
from pxcache_core import errands
from pxcache_core.diagnose.ending import Ended
from pxcache_core.diagnose.examiner import Findings
from pxcache_core.jsonio import Unreadable
from pxcache_core.pipeline.prepare import Exchange

_MOST_CONVERSATIONS = 8  # each holds its last request
_MARGIN_S = 30  # for a renewal to reach the provider before the entry expires


class KeepAlive:
    name = "pxcache-keep-alive"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._watches: dict[bytes, asyncio.Task[None]] = {}  # by conversation, oldest first
        service.audience.at_once.append(self._start)

    def done(self) -> None:
        for watch in self._watches.values():
            watch.cancel()

    def stop(self, exchange: Exchange) -> None:
        """The conversation is no longer idle."""
        if exchange.turn and (watch := self._watches.pop(exchange.turn.conversation, None)):
            watch.cancel()

    def _start(self, report: Report) -> None:
        exchange, findings, event = report.exchange, report.findings, report.event
        if not (self._service.config.keep_alive and exchange and exchange.turn and findings and event.cache_expires):
            return
        if event.outcome == "ok" and report.flow.websocket is None:
            self.stop(exchange)
            self._watches = {name: watch for name, watch in self._watches.items() if not watch.done()}
            if len(self._watches) >= _MOST_CONVERSATIONS:
                self._watches.pop(next(iter(self._watches))).cancel()
            watch = self._watch(outbound.like(report.flow), exchange, findings, event.cache_expires - event.time)
            self._watches[exchange.turn.conversation] = asyncio.create_task(watch)

    async def _watch(self, flow: http.HTTPFlow, exchange: Exchange, findings: Findings, lifetime: float) -> None:
        used, renewals = findings.event.time, 0
        with contextlib.suppress(Unreadable):
            while True:
                await asyncio.sleep(used + max(lifetime - _MARGIN_S, lifetime / 2) - time.time())
                errand, worthwhile = await self._service.account(partial(errands.keep_alive, exchange)) or (None, 0)
                has_expired = time.time() >= used + lifetime  # the machine may have slept
                if errand is None or has_expired or renewals >= min(worthwhile, self._service.config.keep_alive):
                    return
                used, renewals = time.time(), renewals + 1
                # Once it is sent it is billed, so it is logged even if the conversation goes on meanwhile.
                if not await asyncio.shield(self._renew(flow, exchange, findings, errand)):
                    return

    async def _renew(self, flow: http.HTTPFlow, exchange: Exchange, findings: Findings, errand: errands.Errand) -> bool:
        """Whether the entry was still there."""
        at, tee = time.time(), Tee(exchange.job.route.wire)
        if response := await outbound.run_errand(flow, errand):
            tee(response.get_content(strict=False) or b"")
        ended = Ended(new_id(), tee.close(), response.status_code if response else None)
        await self._service.publish(
            lambda: Report(errands.settle_errand(exchange, ended, "keep_alive", at, findings), flow)
        )
        return ended.outcome == "ok" and bool(ended.reply.usage.read)
