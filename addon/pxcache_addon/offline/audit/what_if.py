"""Works out how each profile would have changed the recorded bill, by playing logs through the engine."""

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import NamedTuple

from pxcache_addon import allocator
from pxcache_addon.offline.audit.findings import BillChange
from pxcache_addon.offline.audit.sampling import Pick
from pxcache_addon.offline.audit.scanning import priced
from pxcache_addon.offline.audit.workers import Catalog, in_parallel
from pxcache_addon.offline.logs.reading import LogReading
from pxcache_addon.offline.recordings.rebuilt import Rebuilder
from pxcache_addon.offline.runner import Profile, Runner
from pxcache_core.prompt.jsonio import Unreadable

_REUSED_BYTES = 16 * 2**20  # the largest request whose memory is kept for the next
_REQUESTS_FOR_A_PROCESS = 200  # fewer are played sooner than a process starts


class _Job(NamedTuple):
    """One log to play under all profiles."""

    pick: Pick
    subscription: bool


def simulating(
    picks: Iterable[Pick], profiles: Mapping[str, Profile], subscriptions: Container[str], catalog: Catalog
) -> AbstractContextManager[Iterator[dict[str, BillChange]]]:
    """Give, log by log, what each profile does to the bill that the log stands for.

    `subscriptions` are the conversations that a subscription paid for. The longest logs go first, so that no core is
    left with one at the end.
    """
    longest_first = sorted(picks, key=lambda pick: pick.share.requests, reverse=True)
    jobs = [_Job(pick, pick.share.conversation in subscriptions) for pick in longest_first]
    processes = sum(pick.share.requests for pick in longest_first) // _REQUESTS_FOR_A_PROCESS
    return in_parallel(partial(_simulate, catalog, profiles), jobs, processes)


def _simulate(catalog: Catalog, profiles: Mapping[str, Profile], job: _Job) -> dict[str, BillChange]:
    """Play one log under each profile, and scale the results to the bill that the log stands for.

    Replies that are not the log's share are played too, since the conversation builds on them, but are not counted. A
    profile that changes no request needs no playing, since its bill is the recorded one.
    """
    allocator.reuse_memory(_REUSED_BYTES)
    share = job.pick.share
    active = {name: profile for name, profile in profiles.items() if not profile.settings.is_passive}
    runner = Runner(active, catalog.models, catalog.tools)
    played_usd = _play(runner, job, catalog)
    scale = job.pick.usd / share.input_usd
    unchanged = BillChange(requests=share.requests, left_out=max(share.requests - len(played_usd), 0))
    changes = dict.fromkeys(profiles, unchanged)
    for name, lane in runner.lanes.items():
        total = lane.sums.total
        changes[name] += BillChange(
            saved_usd=(sum(played_usd) - (total.billed.usd or 0)) * scale,
            renewals_usd=(total.renewals.usd or 0) * scale,
            extra_steps_usd=lane.extra_steps_usd * scale,
        )
    return changes


def _play(runner: Runner, job: _Job, catalog: Catalog) -> list[float]:
    """Play a whole log, and return the recorded input bill of each request that was rebuilt and counted."""
    share = job.pick.share
    rebuilder = Rebuilder(catalog.models, str(share.log), subscription=job.subscription)
    seen = set(share.uncounted)
    left = share.requests  # An agent that is still at work has added more since they were counted.
    at = share.log.written
    played_usd = []
    for logged in LogReading(share.log, keeps_text=True):
        if not logged.is_billed:
            continue
        at = logged.sent.at or at
        is_counted = left > 0 and logged.key not in seen
        seen.add(logged.key)
        left -= is_counted
        try:
            runner.play(rebuilder.request(logged), at, is_counted=is_counted)
        except (Unreadable, UnicodeEncodeError):  # the second for half a character in an id
            continue
        if is_counted:
            _, cost = priced(logged, catalog.models, at)
            played_usd.append(cost.input_usd or 0)
    runner.finish()
    return played_usd
