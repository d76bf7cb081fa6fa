"""Works out how each profile would have changed the recorded bill, on a sample of the logs if they are too many."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from itertools import accumulate
from operator import add
from typing import NamedTuple

from pxcache_addon.offline.audit.scanning import priced
from pxcache_addon.offline.audit.spending import Share
from pxcache_addon.offline.audit.workers import Catalog
from pxcache_addon.offline.logs.reading import LogReading
from pxcache_addon.offline.recordings.rebuilt import Rebuilder
from pxcache_addon.offline.runner import Profile, Runner
from pxcache_core.prompt.jsonio import Unreadable


class Pick(NamedTuple):
    """A log to simulate, and the recorded input bill that it stands for."""

    share: Share
    usd: float


def sample(shares: Iterable[Share], most_requests: int) -> list[Pick]:
    """Return every log with a price if they have few enough requests, and otherwise a sample of at least one.

    The logs are lined up by agent and by the share of their bill that misses took, which foretells much of a saving,
    and picked at equal steps of dollars. So a log's chance follows its cost, the same logs are picked on every run, and
    each pick stands for one step of the bill. No log is cut short, since its start saves less than the whole.
    """
    if not most_requests:
        return []
    lined_up = [share for share in shares if share.input_usd]
    lined_up.sort(key=lambda share: (share.agent, share.lost_usd / share.input_usd))
    if sum(share.requests for share in lined_up) <= most_requests:
        return [Pick(share, share.input_usd) for share in lined_up]
    ends = list(accumulate(share.input_usd for share in lined_up))

    def picks(steps: int) -> list[Pick]:
        hits = Counter(bisect_left(ends, (number + 0.5) * ends[-1] / steps) for number in range(steps))
        return [Pick(lined_up[at], count * ends[-1] / steps) for at, count in hits.items()]

    def size(steps: int) -> int:
        return sum(pick.share.requests for pick in picks(steps))

    most_steps = bisect_right(range(1, most_requests + 1), most_requests, key=size)
    return picks(max(most_steps, 1))


class Job(NamedTuple):
    """One log to play under all profiles."""

    pick: Pick
    subscription: bool


@dataclass(frozen=True)
class BillChange:
    """What a profile does to the bill, in dollars."""

    saved_usd: float = 0.0  # net of the renewals
    renewals_usd: float = 0.0
    extra_steps_usd: float = 0.0  # what the agent is likely to spend because text was hidden
    requests: int = 0  # from which these figures are scaled
    left_out: int = 0  # those of them that could not be rebuilt, and are taken to cost what they did

    def __add__(self, other: "BillChange") -> "BillChange":
        return BillChange(*map(add, astuple(self), astuple(other)))


def simulate(catalog: Catalog, profiles: Mapping[str, Profile], job: Job) -> dict[str, BillChange]:
    """Play one log under each profile, and scale the results to the bill that the log stands for.

    Replies that are not the log's share are played too, since the conversation builds on them, but are not counted. A
    profile that changes no request needs no playing, since its bill is the recorded one.
    """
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


def _play(runner: Runner, job: Job, catalog: Catalog) -> list[float]:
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
