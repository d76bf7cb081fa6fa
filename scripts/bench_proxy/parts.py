"""The measurements. Each starts proxies of its own, and yields figures."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack
from itertools import count
from statistics import median, quantiles
from typing import NamedTuple

from .rig import Bench, Client, Invalid, Rig
from .talk import TURNS, Talk
from .upstream import Ticket

_MOST_MEGABYTES = 150
_TESTS_IN_LONG_LOG = 9400  # about 0.6 MB


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    most: float | None = None  # the target
    basis: str = ""

    @property
    def missed(self) -> bool:
        return self.most is not None and self.value > self.most


def ratio(name: str, seconds: float, base: float, most: float | None = None) -> Figure:
    return Figure(name, seconds / base, "times", most, f"{seconds * 1e3:,.1f} ms against {base * 1e3:,.1f} ms")


async def delay(bench: Bench, conversations: int = 8) -> AsyncIterator[Figure]:
    """From the client's send to the upstream's receipt. The proxies take turns, a conversation at a time."""
    for name, pause in (("at once", 0), ("after 50 ms", 0.05)):
        async with bench.pxcache() as ours, bench.bare() as bare:
            await ours.warm_up()
            await bare.warm_up()
            ours_cpu = -ours.cpu_seconds()
            bare_cpu = -bare.cpu_seconds()
            delays: list[float] = []
            base: list[float] = []
            for seed in range(1, conversations + 1):
                delays += await _converse(ours, seed, pause)
                await ours.idle()
                base += await _converse(bare, seed, pause)
            ours_cpu += ours.cpu_seconds()
            bare_cpu += bare.cpu_seconds()
            yield ratio(f"{name}: median", median(delays), median(base), 2)
            yield ratio(f"{name}: 99th percentile", quantiles(delays, n=100)[-1], quantiles(base, n=100)[-1], 4)
            yield ratio(f"{name}: CPU a request", ours_cpu / len(delays), bare_cpu / len(base))
            basis = f"against {bare.megabytes(peak=True):.0f} MB"
            yield Figure(f"{name}: peak memory", ours.megabytes(peak=True), "MB", _MOST_MEGABYTES, basis)
    middles = [Talk(seed, TURNS // 2) for seed in range(1, conversations + 1)]
    basis = f"{median(talk.blocks for talk in middles):.0f} blocks; {len(delays)} requests"
    yield Figure("the median request", median(len(talk.request()) for talk in middles) / 1e3, "KB", basis=basis)


async def _converse(rig: Rig, seed: int, pause: float) -> list[float]:
    talk = Talk(seed)
    delays = []
    async with rig.client() as client:
        for _ in range(TURNS):
            delays.append(await client.turn(talk))
            await asyncio.sleep(pause)
    return delays


async def ready(bench: Bench, rounds: int = 5) -> AsyncIterator[Figure]:
    """From launch until a conversation's first request is answered."""
    ours: list[float] = []
    bare: list[float] = []
    for _ in range(rounds):
        for start, seconds in ((bench.pxcache, ours), (bench.bare, bare)):
            async with start() as rig, rig.client() as client:
                await client.turn(Talk(seed=1))
                seconds.append(time.perf_counter() - rig.launched)
    basis = f"{median(ours):.2f} s against {median(bare):.2f} s"
    yield Figure("later than bare", median(ours) - median(bare), "s", 1, basis)


async def size(bench: Bench, rounds: int = 3, next_turns: int = 5) -> AsyncIterator[Figure]:
    """The delay of a request with 5,000 messages against one with 500."""
    small = 250  # turns, of two messages each
    large = 2500
    delays: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    megabytes = {}
    async with bench.pxcache() as rig:
        await rig.warm_up()
        for seed, turns in enumerate([small, small, large] * rounds, 1):
            talk = Talk(seed, turns)
            megabytes[turns] = len(talk.request()) / 1e6
            async with rig.client() as client:
                for case in ["first seen", *["next turn"] * next_turns]:
                    delays[case, turns].append(await client.turn(talk))
                    await rig.idle()
        for case in ("first seen", "next turn"):
            yield ratio(case, median(delays[case, large]), median(delays[case, small]), 12)
        basis = f"{megabytes[large]:.1f} MB against {megabytes[small]:.2f} MB"
        yield Figure("bytes", megabytes[large] / megabytes[small], "times", basis=basis)
        yield Figure("peak memory", rig.megabytes(peak=True), "MB")


async def growth(bench: Bench, early: int = 200, late: int = 2000) -> AsyncIterator[Figure]:
    """The processor time that pxcache adds to a small turn, on all its threads, late in a conversation over early."""
    async with bench.pxcache() as rig:
        ours = await _cpu_around(rig, (early, late))
    async with bench.bare() as rig:
        bare = await _cpu_around(rig, (early, late))
    for turn in (early, late):
        yield ratio(f"CPU at turn {turn:,}", ours[turn], bare[turn])
    yield ratio(f"beyond bare: {late:,} over {early:,}", ours[late] - bare[late], ours[early] - bare[early], 2)


async def _cpu_around(rig: Rig, turns: tuple[int, ...], samples: int = 100) -> dict[int, float]:
    """Hold one conversation of small turns, and return the mean processor time of a request around each of `turns`."""
    talk = Talk(seed=1)

    async def converse(client: Client, requests: int) -> None:
        for _ in range(requests):
            await client.send(talk.request(), Ticket(talk.seed, talk.advance([talk.test(3)])))
        await rig.idle()

    seconds = {}
    sent = 0
    async with rig.client() as client:
        for turn in turns:
            await converse(client, turn - samples // 2 - sent)
            before = rig.cpu_seconds()
            await converse(client, samples)
            seconds[turn] = (rig.cpu_seconds() - before) / samples
            sent = turn + samples // 2
    return seconds


async def logs(bench: Bench, rounds: int = 3) -> AsyncIterator[Figure]:
    """The delay of small requests while nine other clients each send a new test log of 0.6 MB."""
    seeds = count(1)
    async with bench.pxcache() as our_rig, bench.bare() as bare_rig:
        await our_rig.warm_up()
        await bare_rig.warm_up()
        for name, is_opening in (("a next turn", False), ("a new conversation", True)):
            ours: list[float] = []
            bare: list[float] = []
            for _ in range(rounds):
                ours += await _delays_beside_logs(our_rig, seeds, is_opening=is_opening)
                bare += await _delays_beside_logs(bare_rig, seeds, is_opening=is_opening)
            basis = f"against {max(bare) * 1e3:.1f} ms; median {median(ours) * 1e3:.1f} ms of {len(ours)} requests"
            yield Figure(f"{name}: the worst", max(ours) * 1e3, "ms", 100, basis)


async def _delays_beside_logs(rig: Rig, seeds: Iterator[int], *, is_opening: bool) -> list[float]:
    """Return the delays of small requests, 10 ms apart, from the sending of the logs until all are answered."""
    async with AsyncExitStack() as connected:
        sends = []
        for talk in [Talk(next(seeds)) for _ in range(9)]:
            sender = await connected.enter_async_context(rig.client())
            await sender.send(talk.request(), Ticket(talk.seed, talk.advance([talk.test(_TESTS_IN_LONG_LOG)])))
            body = talk.request()
            sends.append(sender.send(body, Ticket(talk.seed, talk.advance(), usage={"input_tokens": 50_000})))
        client = await connected.enter_async_context(rig.client())
        small = Talk(next(seeds))
        await client.turn(small)
        await rig.idle()
        delays = []
        sending = asyncio.gather(*sends)
        while not sending.done():
            await asyncio.sleep(0.01)
            if is_opening:
                small = Talk(next(seeds))
            delays.append(await client.send(small.request(), Ticket(small.seed, small.advance([small.test(3)]))))
        await sending
    await rig.idle()
    return delays


async def pdf(bench: Bench, rounds: int = 5) -> AsyncIterator[Figure]:
    """The delay of small requests while another client sends a 10 MB PDF, and while that is accounted for."""
    ours: list[list[float]] = []
    bare: list[list[float]] = []
    seeds = count(1)
    async with bench.pxcache() as our_rig, bench.bare() as bare_rig:
        await our_rig.warm_up()
        await bare_rig.warm_up()
        for _ in range(rounds):
            ours.append(await _delays_beside_pdf(our_rig, seeds))
            bare.append(await _delays_beside_pdf(bare_rig, seeds))
    for name, pick, most in (("the worst", max, 100), ("a round's worst, median", median, None)):
        worst, base = (pick(map(max, delays)) * 1e3 for delays in (ours, bare))
        yield Figure(name, worst, "ms", most, f"against {base:.1f} ms; {rounds} PDFs, {sum(map(len, ours))} requests")


async def _delays_beside_pdf(rig: Rig, seeds: Iterator[int]) -> list[float]:
    """Return the delays of conversations that open every 10 ms, from a PDF's send until a second after its reply."""
    heavy = Talk(next(seeds))
    delays = []
    heavy.attach_pdf(10_000_000)
    body = heavy.request()
    ticket = Ticket(heavy.seed, heavy.advance(), usage={"input_tokens": 150_000})

    async def send_pdf() -> None:
        async with rig.client() as sender:
            await sender.send(body, ticket)
        await asyncio.sleep(1)

    async with rig.client() as client:
        await client.turn(Talk(next(seeds)))  # which opens the connection to the upstream
        sending = asyncio.create_task(send_pdf())
        while not sending.done():
            await asyncio.sleep(0.01)
            delays.append(await client.turn(Talk(next(seeds))))
        await sending
    await rig.idle()
    return delays


async def stream(bench: Bench) -> AsyncIterator[Figure]:
    """How late one client's events come, one every 5 ms, while another's large results are drawn as pages."""
    async with bench.bare() as rig:
        base, _ = await _lateness(rig)
    async with bench.pxcache("max") as rig:
        late, pages = await _lateness(rig)
    if not pages:
        raise Invalid("pxcache drew no pages")
    basis = f"against {max(base) * 1e3:.1f} ms; {len(late):,} events, {pages} pages"
    yield Figure("the latest event", max(late) * 1e3, "ms", 50, basis)
    yield Figure("99th percentile", quantiles(late, n=100, method="inclusive")[-1] * 1e3, "ms")


async def _lateness(rig: Rig, conversations: int = 6) -> tuple[list[float], int]:
    """Return the seconds that each event took, and how many pages the other client's requests came to."""
    await rig.warm_up()
    talks = [Talk(seed) for seed in range(2, 2 + conversations)]
    heavy = [list(_heavy_requests(talk)) for talk in talks]  # beforehand, or making them would hold up the stream
    quiet = Talk(seed=1)
    done = asyncio.Event()
    async with rig.client() as listener, rig.client() as sender:
        body = quiet.request()
        held = Ticket(quiet.seed, quiet.advance(), done)
        listening = asyncio.create_task(listener.send(body, held))
        while not (listener.ticks or listening.done()):
            await asyncio.sleep(0.01)
        for requests in heavy:
            for body, ticket in requests:
                await sender.send(body, ticket)
        done.set()
        await listening
    late = [came - left for left, came in zip(held.ticks, listener.ticks, strict=True)]
    return late, sum(requests[-1][1].images for requests in heavy)


def _heavy_requests(talk: Talk, turns: int = 5) -> Iterator[tuple[bytes, Ticket]]:
    """Each turn brings two files and a log of about 100 KB each."""
    for _ in range(turns):
        yield talk.request(), Ticket(talk.seed, talk.advance([talk.read(250), talk.read(250), talk.test(1400)]))


async def memory(bench: Bench, conversations: int = 200, at_a_time: int = 32) -> AsyncIterator[Figure]:
    """Flat means that the median over the last fifth of the requests is within 5% of that over the middle fifth.

    The caches fill in the first two fifths, and single readings swing by a tenth between collections.
    """
    seeds = iter(range(1, conversations + 1))
    resident: list[float] = []

    async def agent(rig: Rig) -> None:
        for talk in map(Talk, seeds):
            async with rig.client() as client:
                for _ in range(TURNS):
                    await client.turn(talk)
                    resident.append(rig.megabytes())

    async with bench.pxcache() as rig:
        await asyncio.gather(*(agent(rig) for _ in range(at_a_time)))
        peak = rig.megabytes(peak=True)
    fifth = len(resident) // 5
    levels = {start: median(resident[start : start + fifth]) for start in range(0, 5 * fifth, fifth)}
    for start, level in levels.items():
        yield Figure(f"requests {start + 1:,} to {start + fifth:,}", level, "MB")
    yield Figure("peak", peak, "MB")
    growth = 100 * (levels[4 * fifth] / levels[2 * fifth] - 1)
    yield Figure("growth", growth, "%", 5, "from the middle fifth to the last")
