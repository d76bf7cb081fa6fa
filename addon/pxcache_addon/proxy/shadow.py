"""Runs shadow checks on a sample of answered requests. No client waits for one, or sees anything of it."""

import asyncio
import random
import time
from collections.abc import Hashable
from contextlib import suppress
from functools import partial

from mitmproxy import http

from pxcache_addon.proxy import logins, outbound
from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.proxy.service import Service, new_id
from pxcache_core.costs.spending import Spending
from pxcache_core.diagnostics import shadow
from pxcache_core.diagnostics.event import Event, Shadow
from pxcache_core.diagnostics.outcome import begin_event
from pxcache_core.diagnostics.synthetic import billed_usd, synthetic_event
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.prompt.lru import Lru

_KIND = "shadow"
_MOST_AT_ONCE = 4  # each holds a request in two forms
_MOST_TENANTS = 4096  # whose place in the day's spending is remembered
_TIMEOUT_S = 600


class ShadowChecks:
    name = "pxcache-shadow-checks"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._checks: set[asyncio.Task[None]] = set()
        self._spendings: Lru[str, Spending] = Lru(_MOST_TENANTS)
        service.events.immediate.append(self._sample)

    def done(self) -> None:
        for check in self._checks:
            check.cancel()

    def _sample(self, report: Report) -> None:
        exchange, event, flow = report.exchange, report.event, report.flow
        if exchange is None or event.kind != "turn" or event.outcome != "ok" or exchange.request.bypass:
            return
        if 100 * random.random() >= self._service.config.shadow_percent or not shadow.steps_in(exchange, event):
            return
        if not logins.has_api_key(flow.request, exchange.model.host):
            reason = "no API key"
        elif flow.websocket:
            reason = "WebSocket"
        else:
            reason = "other checks were running" if len(self._checks) >= _MOST_AT_ONCE else ""
        check = asyncio.create_task(self._check(outbound.like(flow), exchange, event, reason))
        self._checks.add(check)
        check.add_done_callback(self._checks.discard)

    async def _check(self, flow: http.HTTPFlow, exchange: Exchange, checked: Event, reason: str) -> None:
        account, steps, at = self._service.account, shadow.steps_in(exchange, checked), time.time()
        spending = self._spending(checked.tenant)
        session = self._service.engine.session(exchange.request)
        with suppress(Unreadable):
            if not (reason := reason or await account(partial(shadow.obstacle, session, exchange, checked))):
                check = await account(partial(shadow.plan, exchange, checked))
                reserved = check.worst.usd(exchange.model, at) * len(check.requests)
                if await account(partial(spending.add, reserved, at, self._service.config.shadow_day_usd)):
                    cost = await self._run(flow, exchange, checked, check)
                    await account(partial(spending.add, cost - reserved, at))
                    return
            event = begin_event(exchange, _KIND)
            event.id, event.time, event.conversation = new_id(), at, checked.conversation
            event.skipped = reason or "the day's cap"
            event.shadow = Shadow(checked.id, steps, event.skipped)
            self._service.publish(partial(Report, event, flow))

    def _spending(self, tenant: str) -> Spending:
        ledger, spending = self._service.engine.ledger, self._spendings.get(tenant)
        if spending is None or spending.ledger is not ledger:
            self._spendings.put(tenant, spending := Spending(ledger, tenant))
        return spending

    async def _run(self, flow: http.HTTPFlow, exchange: Exchange, checked: Event, check: shadow.Check) -> float:
        """Send and log the requests in turn, until one fails, and return what they cost. The last has the result."""
        actions: list[Hashable] = []
        cost, tools = 0.0, self._service.engine.tools
        for number, request in enumerate(check.requests, 1):
            at = time.time()
            answer = await outbound.run_synthetic(flow, request, _TIMEOUT_S)
            ended = answer.outcome(new_id(), exchange.wire)
            event = synthetic_event(begin_event(exchange, _KIND), exchange.model, ended, at, check.worst)
            event.conversation = checked.conversation
            cost += billed_usd(event)
            if (ended.reply.usage.output or 0) > check.worst.output:
                session = self._service.engine.session(exchange.request)
                await self._service.account(partial(shadow.note_overrun, session, exchange, at))
            elif ended.outcome == "ok" and ended.reply.stop:
                with suppress(Unreadable):
                    body = await self._service.account(answer.decoded)
                    read = partial(shadow.action, exchange, tools, body, ended.reply)
                    actions.append(await self._service.account(read))
            if len(actions) < number or number == len(check.requests):
                event.shadow = shadow.compare(checked.id, shadow.steps_in(exchange, checked), actions)
            self._service.publish(partial(Report, event, flow))
            if event.shadow:
                break
        return cost
