"""The engine behind worker threads, and the way of each event to the log and its audience."""

import asyncio
import secrets
import time
from collections.abc import Callable, Coroutine
from concurrent import futures
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import msgspec
from mitmproxy import connection, http
from mitmproxy.proxy import mode_specs

from pxcache_addon.proxy.audience import Audience, Report
from pxcache_addon.proxy.console import Console
from pxcache_addon.proxy.faults import Fault, contained
from pxcache_addon.proxy.options import Config
from pxcache_addon.state import State, state_folder
from pxcache_core import wire
from pxcache_core.diagnose.ending import Ended, begin_event
from pxcache_core.diagnose.event import Event
from pxcache_core.engine import Engine
from pxcache_core.jsonio import Unreadable
from pxcache_core.pipeline.job import Request
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.usage import Reply

T = TypeVar("T")

_REWRITERS = 2  # more only take the interpreter from the event loop
_LAST_WORDS_S = 5


def new_id() -> str:
    return secrets.token_hex(5)


class Service:
    """Its methods are for the event loop, except `prepare`."""

    def __init__(self) -> None:
        self.config = Config()
        self.console = Console()
        self.audience = Audience(self.console)
        self.state = State()
        self._engine: Engine | None = None
        self._rewriters = ThreadPoolExecutor(_REWRITERS, "pxcache-rewrite")
        self._reporter = ThreadPoolExecutor(1, "pxcache-report")
        self._settling: set[asyncio.Task[None]] = set()
        self._dispensable: set[asyncio.Task[Any]] = set()

    @property
    def engine(self) -> Engine:
        self._engine = self._engine or Engine(self.state.ledger)
        return self._engine

    def configure(self, config: Config) -> None:
        """Raises UnreadableFile if one of the user's tables is not valid."""
        if self._engine is None:  # a reload carries on after an error, and must then still find its ledger
            self.state, self.config = State(config.dir), config
            self._engine = self.state.engine()
        elif state_folder(config.dir) != self.state.folder:
            state = State(config.dir)
            self._engine, self.state = state.engine(), state
        self.config = config

    def close(self) -> None:
        """Waits for the events under way to reach the log."""
        self.audience.close()
        futures.wait([self._reporter.submit(self.state.ledger.close)], _LAST_WORDS_S)

    def is_llm_host(self, client: connection.Client, host: str, port: int) -> bool:
        if is_reverse(client) or self.engine.shop.models.knows_host(host):
            return True
        return any(pattern.matches(host, port) for pattern in self.config.host_patterns)

    def route(self, flow: http.HTTPFlow) -> wire.Route | None:
        """None unless the flow's URL is that of an LLM call."""
        is_ours = self.is_llm_host(flow.client_conn, host_of(flow), flow.request.port)
        return wire.route(flow.request.path) if is_ours else None

    def prepare(self, request: Request) -> Exchange:
        """For a worker thread. After a fault, old blocks still go as before: the original would lose the cache."""
        prepare = partial(self.engine.prepare, settings=self.config.settings)
        try:
            return contained(partial(prepare, request))
        except Fault as fault:
            exchange = prepare(replace(request, bypass=True))
            exchange.warnings.append(f"{fault}, so new blocks went as they came")
            return exchange

    async def rewrite(self, work: Callable[[], T]) -> T:
        """Run `work` off the event loop, once the ledger knows every reply so far. Raises only Unreadable."""
        for task in self._dispensable:
            task.cancel()
        if self._settling:
            await asyncio.wait(self._settling)
        return await self._run(self._rewriters, work)

    def once_sent(self, exchange: Exchange) -> None:
        """Use the time for which the provider is busy. A fault in the study is met again, and reported, in `settle`."""
        loop = asyncio.get_running_loop()  # it writes the request before it turns to these
        loop.call_soon(self.audience.catch_up)
        loop.call_soon(self._reporter.submit, self.engine.study, exchange)

    async def account(self, work: Callable[[], T]) -> T:
        """Run `work` off the event loop, in the order of asking. Raises only Unreadable."""
        return await self._run(self._reporter, work)

    async def _run(self, threads: ThreadPoolExecutor, work: Callable[[], T]) -> T:
        try:
            return await asyncio.get_running_loop().run_in_executor(threads, contained, work)
        except Fault as fault:
            self.console.warn_once(str(fault))
            raise

    def in_background(self, accounting: Coroutine[Any, Any, None]) -> None:
        """The client does not wait for `accounting`, but its next request does."""
        task = asyncio.create_task(accounting)
        self._settling.add(task)
        task.add_done_callback(self._settling.discard)

    async def wait_while_idle(self, task: asyncio.Task[Any], seconds: float) -> None:
        """Give `task` this long to finish, unless a request comes, which must not wait for it."""
        self._dispensable.add(task)
        await asyncio.wait([task], timeout=seconds)
        self._dispensable.discard(task)
        task.cancel()

    async def settle(self, flow: http.HTTPFlow, exchange: Exchange, ending: Callable[[], Ended]) -> None:
        engine = self.engine

        def examine() -> Report:
            ended = ending()
            try:
                findings = contained(partial(engine.settle, exchange, ended))
            except Unreadable as fault:
                event = ended.complete(begin_event(exchange, exchange.role))
                event.warnings = [f"{fault}, so the request was not diagnosed"]
                return Report(event, flow)
            return Report(findings.event, flow, exchange, findings)

        try:
            await self.publish(examine)
        except Unreadable as error:
            self.skip(flow, str(error))

    def skip(self, flow: http.HTTPFlow, reason: str, reply: Reply | None = None) -> None:
        """Log a request that was passed on unread, or a `reply` to none."""
        profile = self.config.settings.profile
        event = Event(
            id=new_id(), time=time.time(), kind="skipped", host=host_of(flow), profile=profile, skipped=reason
        )
        if reply:
            event.model, event.stop, event.error, event.usage = reply.model, reply.stop, reply.error, reply.usage
        self.in_background(self.publish(lambda: Report(event, flow)))

    async def publish(self, make: Callable[[], Report]) -> None:
        log = self.state.log

        def write() -> tuple[Report, str]:
            report = make()
            try:
                log.append(msgspec.json.encode(report.event))
            except OSError as error:
                return report, f"{log.path} cannot be written ({error.strerror or 'it is locked'}); events are not kept"
            return report, ""

        report, problem = await self.account(write)
        # A folder that takes no events takes no ledger either, and one warning is enough.
        self.console.warn_once(*report.event.warnings or [problem])
        self.audience.announce(report)


def is_reverse(client: connection.Client) -> bool:
    return isinstance(client.proxy_mode, mode_specs.ReverseMode)


def host_of(flow: http.HTTPFlow) -> str:
    """In transparent modes the connection has only an address, and in reverse mode the header may name the proxy."""
    return flow.request.host if is_reverse(flow.client_conn) else flow.request.pretty_host
