"""The engine behind worker threads, and the way of each event to the log and its listeners."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec
from mitmproxy import connection, http
from mitmproxy.proxy import mode_specs

from pxcache_addon.history.opening import history_of
from pxcache_addon.history.store import History
from pxcache_addon.proxy import codings, labels
from pxcache_addon.proxy.bookings import Booking
from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.event_bus import EventBus, Report
from pxcache_addon.proxy.faults import Fault, contained
from pxcache_addon.proxy.options import Config
from pxcache_addon.proxy.recorder import Recorder
from pxcache_addon.proxy.resends import AskedOnce
from pxcache_addon.proxy.tenants import tenant_of
from pxcache_addon.storage.folder import state_folder
from pxcache_addon.storage.state import State
from pxcache_addon.storage.waiting import STORE_WAIT_S, waiting_at_most
from pxcache_core import formats
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import Outcome, begin_event
from pxcache_core.engine import Engine
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.pipeline.parsing import Parsed
from pxcache_core.pipeline.recalls import HistoryNeeded
from pxcache_core.pipeline.request import Request
from pxcache_core.pipeline.rewrite import Fallback
from pxcache_core.pipeline.settings import STEP_NAMES, Settings
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.prompt.usage import Reply
from pxcache_core.steps import repair

T = TypeVar("T")

_REWRITERS, _REPORTERS = 8, 2  # a thread starts only when the others are busy
_SENDING_S = 0.001  # for a request to leave, before other work competes for the interpreter
_QUICK_REPLY_S = 0.25  # other proxies learn of a request after this long, unless its reply has told them
_MARKERS_WAIT_S = 0.5  # for other conversations' bookings; going without them costs one cache write at most
_LAST_WORDS_S = 5
_LAST_EVENTS_S = 10  # for a store to take them, since a container's folder goes with it


def new_id() -> str:
    return secrets.token_hex(5)


class Service:
    """Runs the engine for the hooks. Its methods are for the event loop, except `prepare` and `catch_up_with`."""

    def __init__(self) -> None:
        self.config = Config()
        self.console = Console()
        self.events = EventBus(self.console)
        self.state = State()
        self.recorder = _recorder_of(self.state)
        self.amend: Callable[[Exchange, Outcome], Outcome] = lambda _, outcome: outcome  # before it is settled
        self._engine: Engine | None = None
        self._rewriters = ThreadPoolExecutor(_REWRITERS, "pxcache-rewrite")
        self._reporters = ThreadPoolExecutor(_REPORTERS, "pxcache-report")
        self._asked = AskedOnce()
        self._bookings: dict[Booking, asyncio.Task[None]] = {}  # oldest first
        self._untold: set[Exchange] = set()  # of which other proxies do not know yet

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or Engine(self.state.ledger)
        return self._engine

    @property
    def history(self) -> History:
        return self.recorder.history

    def configure(self, config: Config) -> None:
        """Raises UnreadableFile if one of the user's tables is not valid."""
        if self._engine is None:  # a reload carries on after an error, and must then still find its ledger
            self.state, self.config = State(config.dir, config.store_url), config
            self.recorder = _recorder_of(self.state)
            self._engine = self.state.engine()
        elif (state_folder(config.dir), config.store_url) != (self.state.folder, self.state.store):
            state, earlier = State(config.dir, config.store_url), self.state
            self._engine, self.state = state.engine(), state
            self._reporters.submit(earlier.ledger.close)
            self.recorder.close()
            self.recorder = _recorder_of(state)
        self.config = config

    def close(self) -> None:
        """Wait for the events under way to reach the log and the history."""
        self.events.close()
        futures.wait([self._reporters.submit(booking.run) for booking in self._bookings], _LAST_WORDS_S)
        if self.state.store and not self.recorder.until_stored(_LAST_EVENTS_S):
            self.console.warn_once(
                f"the last events have not reached {self.state.store}; "
                f"start a proxy on {self.state.folder} again, or run `pxcache copy` on that folder"
            )
        futures.wait([self._reporters.submit(self.state.ledger.close)], _LAST_WORDS_S)
        self.recorder.close()

    async def until_booked(self) -> None:
        if self._bookings:
            await asyncio.wait(self._bookings.values())

    def is_llm_host(self, client: connection.Client, host: str, port: int) -> bool:
        if is_reverse(client) or self.engine.models.knows_host(host):
            return True
        return any(pattern.matches(host, port) for pattern in self.config.host_patterns)

    def route(self, flow: http.HTTPFlow) -> formats.Route | None:
        """Return the flow's route, or None unless its URL is that of an LLM call."""
        is_ours = self.is_llm_host(flow.client_conn, host_of(flow), flow.request.port)
        return formats.route(flow.request.path) if is_ours else None

    @waiting_at_most(STORE_WAIT_S)
    def prepare(self, request: Request) -> Exchange:
        """Return what goes out, on a worker thread, once the ledger knows the replies of the request's conversation.

        Raises HistoryNeeded, at most once for a request, if the client should send its whole conversation instead.
        """
        engine, settings = self.engine, self.config.of_tenant(request.tenant).settings
        parsed = self.catch_up_with(request)
        try:
            return contained(partial(engine.prepare, parsed, settings))
        except HistoryNeeded as needed:
            if self._asked.is_first(request.tenant, needed.response):
                raise
            return self.prepare(replace(request, can_resend=False))
        except Fault as fault:  # old blocks still go as before: the original would lose the cache
            exchange = self._after_fault(request, settings)
            exchange.warnings.append(f"{fault}, so new blocks went as they came")
            exchange.fallback = Fallback.OWN_FAULT
            return exchange

    def _after_fault(self, request: Request, settings: Settings) -> Exchange:
        """Return a request without new forms. Its head is still repaired, unless that fails too."""
        again = partial(self.engine.prepare, replace(request, bypass=False, can_resend=False, has_faulted=True))
        try:
            return contained(partial(again, settings.without(STEP_NAMES - {repair.STEP.name})))
        except Fault:
            return again(settings.without(STEP_NAMES))

    def catch_up_with(self, request: Request) -> Parsed:
        """Read a request on a worker thread, and book the replies that may be of its conversation."""
        parsed, bookings = self.engine.parse(request), list(self._bookings)
        for booking in bookings:
            if booking.may_precede(parsed):
                booking.run()
        futures.wait([booking.report for booking in bookings if booking.informs(parsed)], _MARKERS_WAIT_S)
        return parsed

    async def rewrite(self, work: Callable[[], T]) -> T:
        """Run `work`, which a client waits for, off the event loop. Raises only Unreadable."""
        return await self._run(self._rewriters, work)

    def once_sent(self, exchange: Exchange) -> None:
        """Analyse a request while the provider is busy. A fault in that is met again, and reported, in `settle`."""

        def begin() -> None:
            self.events.catch_up()
            self._reporters.submit(self.engine.analyse, exchange)

        asyncio.get_running_loop().call_later(_SENDING_S, begin)
        if self.state.store and exchange.turn:
            self._untold.add(exchange)
            asyncio.get_running_loop().call_later(_QUICK_REPLY_S, self._tell_other_proxies, exchange)

    def _tell_other_proxies(self, exchange: Exchange) -> None:
        if exchange in self._untold:
            self._untold.remove(exchange)
            self._reporters.submit(self.engine.announce, exchange)

    async def account(self, work: Callable[[], T]) -> T:
        """Run `work`, which no client waits for, off the event loop. Raises only Unreadable."""
        return await self._run(self._reporters, work)

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, contained, work)
        except Fault as fault:
            self.console.warn_once(str(fault))
            raise

    def settle(
        self,
        flow: http.HTTPFlow,
        exchange: Exchange,
        ending: Callable[[], Outcome],
        after: Awaitable[Any] | None = None,
    ) -> None:
        """Book a reply, after `after` unless the conversation's next request comes first."""
        engine = self.engine
        self._untold.discard(exchange)  # settling tells them, and to do it again might overwrite the next request

        def diagnose() -> Report:
            outcome = self.amend(exchange, ending())
            try:
                diagnosis = contained(partial(engine.settle, exchange, outcome))
            except Unreadable as fault:
                event = outcome.complete(begin_event(exchange, exchange.role))
                event.warnings = [f"{fault}, so the request was not diagnosed"]
                return Report(event, flow)
            return Report(diagnosis.event, flow, exchange, diagnosis)

        self.publish(diagnose, exchange, after)

    def skip(self, flow: http.HTTPFlow, reason: str, reply: Reply | None = None) -> None:
        """Log a request that was passed on unread, or a `reply` to none."""
        event = Event(id=new_id(), time=time.time(), kind="skipped", host=host_of(flow), tenant=tenant_of(flow))
        event.profile, event.skipped = self.config.of_tenant(event.tenant).settings.profile, reason
        if reason in codings.LIMITS:
            event.warnings = [codings.LOSES_FORMS]
        if reply:
            event.model, event.stop, event.error, event.usage = reply.model, reply.stop, reply.error, reply.usage
        self.publish(lambda: Report(event, flow))

    def publish(
        self, make: Callable[[], Report], exchange: Exchange | None = None, after: Awaitable[Any] | None = None
    ) -> None:
        """Make an event off the event loop, log it and announce it. The request after `exchange` waits for that."""
        log, recorder = self.state.log, self.recorder
        recorder.start()

        @waiting_at_most(STORE_WAIT_S)
        def write() -> Report:
            report = make()
            labels.label(report.event, report.flow)
            try:
                log.append(msgspec.json.encode(report.event))
            except OSError as error:
                recorder.note(unlogged=report.event)
                cause = error.strerror or "it is locked"
                return replace(report, problem=f"{log.path} cannot be written ({cause}); events are not kept")
            recorder.note()
            return replace(report, problem=recorder.problem)

        booking, earlier = Booking(write, exchange), list(self._bookings)
        self._bookings[booking] = asyncio.create_task(self._announce(booking, after))
        if after is None:
            self._reporters.submit(booking.run_after, earlier)

    async def _announce(self, booking: Booking, after: Awaitable[Any] | None) -> None:
        booked = asyncio.wrap_future(booking.report)
        try:
            if after:
                await asyncio.wait(
                    [booked, waiting := asyncio.ensure_future(after)], return_when=asyncio.FIRST_COMPLETED
                )
                waiting.cancel()
                self._reporters.submit(booking.run)
            report = await asyncio.shield(booked)
        except Unreadable as fault:
            self.console.warn_once(str(fault))
        else:
            # A folder that takes no events takes no ledger either, and one warning is enough.
            self.console.warn_once(*report.event.warnings or [report.problem])
            self.events.announce(report)
        finally:
            del self._bookings[booking]


def _recorder_of(state: State) -> Recorder:
    return Recorder(history_of(state), state.folder)


def is_reverse(client: connection.Client) -> bool:
    return isinstance(client.proxy_mode, mode_specs.ReverseMode)


def host_of(flow: http.HTTPFlow) -> str:
    """Return the provider's name. A transparent connection has only an address; a reverse one may name the proxy."""
    return flow.request.host if is_reverse(flow.client_conn) else flow.request.pretty_host
