"""What a PostgreSQL store costs: delay against SQLite, and processor time and bytes for each request."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.fakes.postgres import Postgres, find_programs

from .parts import Figure, ratio
from .rig import Bench, Invalid, Rig
from .talk import TURNS, Talk
from .upstream import Upstream

_BYTES = {
    "ledger on disk": "SELECT sum(pg_total_relation_size(name)) FROM unnest('{records,scopes,parts}'::text[]) AS name",
    "ledger's keys and values": """SELECT sum(octet_length(key) + octet_length(value)) FROM (
        SELECT key, value FROM records UNION ALL SELECT digest, value FROM parts
    ) AS stored""",
    "history on disk": "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE relname ~ '^history'",
    "write-ahead log": "SELECT pg_current_wal_lsn() - '0/0'",
}


async def store(bench: Bench, conversations: int = 8) -> AsyncIterator[Figure]:
    """Each conversation goes through SQLite and then through PostgreSQL, which is on loopback and syncs its commits."""
    if not find_programs():
        raise Invalid("PostgreSQL is not installed")
    with Postgres(fsync="on") as server:
        for name, pause, proxies in (("at once", 0, 1), ("after 50 ms", 0.05, 1), ("3 in turn", 0.05, 3)):
            async with AsyncExitStack() as running:
                url = server.new_database()
                folder = running.enter_context(TemporaryDirectory(prefix="pxcache-bench-"))
                on_sqlite = await _start(running, bench, proxies, pxcache_dir=folder)
                team = await _start(running, bench, proxies, pxcache_store=url)
                before = _spent(server, url, on_sqlite, team)
                delays: list[float] = []
                base: list[float] = []
                for seed in range(1, conversations + 1):
                    base += await _converse(on_sqlite, seed, pause)
                    delays += await _converse(team, seed, pause)
                yield ratio(f"{name}: median delay", median(delays), median(base), 1.5)
                if not pause:
                    continue
                for (what, unit), spent in _spent(server, url, on_sqlite, team).items():
                    yield Figure(what, (spent - before[what, unit]) / len(delays), unit, basis=f"a request, {name}")


async def _start(running: AsyncExitStack, bench: Bench, count: int, **store: str) -> list[Rig]:
    """Return so many warm proxies in front of one upstream."""
    upstream = Upstream()
    rigs = [await running.enter_async_context(bench.pxcache("balanced", upstream, **store)) for _ in range(count)]
    for rig in rigs:
        await rig.warm_up()
    return rigs


async def _converse(rigs: Sequence[Rig], seed: int, pause: float) -> list[float]:
    talk = Talk(seed)
    delays = []
    async with AsyncExitStack() as connected:
        clients = [await connected.enter_async_context(rig.client()) for rig in rigs]
        for turn in range(TURNS):
            delays.append(await clients[turn % len(clients)].turn(talk))
            await asyncio.sleep(pause)
    await asyncio.gather(*(rig.idle() for rig in rigs))
    return delays


def _spent(server: Postgres, url: str, on_sqlite: Sequence[Rig], team: Sequence[Rig]) -> dict[tuple[str, str], float]:
    """Return the running totals, by name and unit."""
    assert server.process
    return {
        ("proxies' CPU, SQLite", "ms"): 1e3 * sum(rig.cpu_seconds() for rig in on_sqlite),
        ("proxies' CPU, PostgreSQL", "ms"): 1e3 * sum(rig.cpu_seconds() for rig in team),
        ("database's CPU", "ms"): 1e3 * _cpu_seconds_with_children(server.process.pid),
    } | {(name, "KB"): float(server.run(query, url)[0][0]) / 1e3 for name, query in _BYTES.items()}


def _cpu_seconds_with_children(pid: int) -> float:
    """Return the processor time of a process and of its children, running or ended."""
    pids = [str(pid), *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]
    stats = (Path("/proc", each, "stat").read_text().rpartition(")")[2].split() for each in pids)
    return sum(int(ticks) for stat in stats for ticks in stat[11:15]) / os.sysconf("SC_CLK_TCK")
