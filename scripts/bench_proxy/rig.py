"""A mitmdump in front of an upstream of its own, its clients, and what Linux says of its process."""

import asyncio
import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

from tests.fakes.proxy import ADDON, Proxy

from .talk import Talk
from .upstream import TICKET_HEADER, Ticket, Upstream

_IDLE_S = 0.1
_PATIENCE_S = 120
_NO_FAULT = "fills the context window"  # as the largest requests do


class Invalid(Exception):
    """The run did not exercise what it was meant to, so its figures would mean nothing."""


@dataclass
class Client:
    """One connection, kept open."""

    upstream: Upstream
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    ticks: list[float] = field(default_factory=list)  # when each event of a held reply came

    async def turn(self, talk: Talk) -> float:
        return await self.send(talk.request(), Ticket(talk.seed, talk.advance()))

    async def send(self, body: bytes, ticket: Ticket) -> float:
        """Reads the whole reply, and gives the seconds from sending until the upstream had the request."""
        name = secrets.token_hex(8)
        self.upstream.tickets[name] = ticket
        head = (
            "POST /v1/messages HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-type: application/json\r\n"
            f"{TICKET_HEADER}: {name}\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        request, sent = head.encode() + body, time.perf_counter()
        self.writer.write(request)
        async with asyncio.timeout(_PATIENCE_S):
            await self._read_reply()
        return ticket.arrived - sent

    async def _read_reply(self) -> None:
        status = (await self.reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")[0].decode()
        if " 200 " not in status:
            raise Invalid(f"the proxy answered {status}")
        while size := int(await self.reader.readline(), 16):
            chunk = await self.reader.readexactly(size + 2)
            self.ticks += [time.perf_counter()] * chunk.count(b"event: ping")
        await self.reader.readline()


@dataclass
class Rig:
    proxy: Proxy
    upstream: Upstream
    launched: float

    @contextlib.asynccontextmanager
    async def client(self) -> AsyncIterator[Client]:
        reader, writer = await asyncio.open_connection("127.0.0.1", self.proxy.port)
        with contextlib.closing(writer):
            yield Client(self.upstream, reader, writer)

    async def warm_up(self) -> None:
        talk = Talk(seed=0)
        async with self.client() as client:
            for _ in range(10):
                await client.turn(talk)
        await self.idle()

    async def idle(self) -> None:
        """Waits until the proxy has done what it does after a reply."""
        before = None
        while before != (before := self.cpu_seconds()):
            await asyncio.sleep(_IDLE_S)

    def cpu_seconds(self) -> float:
        user, system = self._proc("stat").rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def megabytes(self, *, peak: bool = False) -> float:
        """Of resident memory."""
        return int(self._proc("status").partition("VmHWM:" if peak else "VmRSS:")[2].split()[0]) * 1024 / 1e6

    def _proc(self, name: str) -> str:
        assert self.proxy.process
        return Path("/proc", str(self.proxy.process.pid), name).read_text()


@dataclass(frozen=True)
class Bench:
    ca_folder: Path  # made once, since that would hide the time to start

    def bare(self) -> contextlib.AbstractAsyncContextManager[Rig]:
        # Unless told to stream, it would hold each reply back until its end.
        return self._running(script=Path(__file__).with_name("stream_replies.py"))

    @contextlib.asynccontextmanager
    async def pxcache(
        self, profile: str = "balanced", upstream: Upstream | None = None, **options: object
    ) -> AsyncIterator[Rig]:
        """Raises Invalid if it took a short cut with any request."""
        async with self._running(upstream, script=ADDON, pxcache_profile=profile, **options) as rig:
            yield rig
            await rig.idle()
            for event in rig.proxy.events(at_least=1):
                faults = [warning for warning in event.get("warnings", ()) if _NO_FAULT not in warning]
                if event["kind"] != "turn" or event["outcome"] != "ok" or faults:
                    problem = faults or event.get("skipped") or event["outcome"]
                    raise Invalid(f"pxcache did not treat a request as a plain turn: {event['kind']}, {problem}")

    @contextlib.asynccontextmanager
    async def _running(self, upstream: Upstream | None = None, **options: object) -> AsyncIterator[Rig]:
        upstream = upstream or Upstream()
        async with upstream.listening() as port:
            with tempfile.TemporaryDirectory(prefix="pxcache-bench-") as folder:
                proxy = Proxy(folder, ca_folder=self.ca_folder, mode=f"reverse:http://127.0.0.1:{port}", **options)
                launched = time.perf_counter()
                with proxy:
                    yield Rig(proxy, upstream, launched)
