"""Works out how each profile would have changed the recorded bill, on a sample of the logs if they are too many."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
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

_FEWEST_PICKS = 3  # a long log is cut short to leave room for this many; its start saves less than the whole


class Pick(NamedTuple):
    """A log to simulate, as far as its first `requests`, and the recorded input bill that it stands for."""

    share: Share
    requests: int
    usd: float


def sample(shares: Iterable[Share], most_requests: int) -> list[Pick]:
    """Return every log with a price if they have few enough requests, and otherwise a sample that has.

    The logs are lined up by agent and by the share of their bill that misses took, which foretells much of a saving,
    and picked at equal steps of dollars. So a log's chance follows its cost, the same logs are picked on every run, and
    each pick stands for one step of the bill.
    """
    lined_up = [share for share in shares if share.input_usd]
    lined_up.sort(key=lambda share: (share.agent, share.lost_usd / share.input_usd))
    if sum(share.requests for share in lined_up) <= most_requests:
        return [Pick(share, share.requests, share.input_usd) for share in lined_up]
    ends = list(accumulate(share.input_usd for share in lined_up))
    longest = max(most_requests // min(_FEWEST_PICKS, len(lined_up)), 1)

    def picks(steps: int) -> list[Pick]:
        hits = Counter(bisect_left(ends, (number + 0.5) * ends[-1] / steps) for number in range(steps))
        return [
            Pick(lined_up[at], min(lined_up[at].requests, longest), count * ends[-1] / steps)
            for at, count in hits.items()
        ]

    def size(steps: int) -> int:
        return sum(pick.requests for pick in picks(steps))

    most_steps = bisect_right(range(1, most_requests + 1), most_requests, key=size)
    return picks(most_steps)


class Job(NamedTuple):
    """One log to play under one profile."""

    pick: Pick
    profile: Profile
    most_bytes: int  # of all its requests together; the log is cut short there


@dataclass(frozen=True)
class BillChange:
    """What a profile does to the bill, in dollars."""

    saved_usd: float = 0.0  # net of the renewals
    renewals_usd: float = 0.0
    rereads_usd: float = 0.0
    extra_steps_usd: float = 0.0  # what the agent is likely to spend because text was hidden
    requests: int = 0  # from which these figures are scaled
    left_out: int = 0  # those of them that could not be rebuilt, and are taken to cost what they did

    def __add__(self, other: "BillChange") -> "BillChange":
        return BillChange(*map(add, astuple(self), astuple(other)))


def simulate(catalog: Catalog, job: Job) -> BillChange:
    """Play one log under one profile, and scale the result to the bill that the log stands for.

    Replies that an earlier log holds are played too, since the conversation builds on them, but are not counted.
    """
    pick = job.pick
    log = pick.share.log
    runner = Runner({"only": job.profile}, catalog.models, catalog.tools)
    rebuilder = Rebuilder(catalog.models, str(log))
    seen = set(pick.share.repeats)
    at = log.written
    size = 0
    played: list[float] = []  # the recorded cost of each request
    left_out: list[float] = []
    for logged in LogReading(log, keeps_text=True):
        if len(played) + len(left_out) == pick.requests or size > job.most_bytes:
            break
        if not logged.is_billed:
            continue
        at = logged.sent.at or at
        is_counted = logged.key not in seen
        seen.add(logged.key)
        costs = played
        try:
            recorded = rebuilder.request(logged)
            if is_counted:
                size += len(recorded.body)
            runner.play(recorded, at, is_counted=is_counted)
        except (Unreadable, UnicodeEncodeError):  # the second for half a character in an id
            costs = left_out
        if is_counted:
            _, cost = priced(logged, catalog.models, at)
            costs.append(cost.input_usd or 0)
    requests = pick.requests
    if size > job.most_bytes:
        requests = len(played) + len(left_out)
    if requests == pick.share.requests:
        runner.finish()
    [lane] = runner.lanes.values()
    recorded_usd = sum(played) + sum(left_out)
    scale = pick.usd / recorded_usd if recorded_usd else 0
    return BillChange(
        saved_usd=(sum(played) - (lane.sums.total.billed.usd or 0)) * scale,
        renewals_usd=(lane.sums.total.renewals.usd or 0) * scale,
        rereads_usd=lane.rereads_usd * scale,
        extra_steps_usd=lane.extra_steps_usd * scale,
        requests=requests,
        left_out=requests - len(played),
    )
