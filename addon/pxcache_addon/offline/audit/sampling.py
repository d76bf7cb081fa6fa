"""Chooses the logs that the what-if plays, if there are too many to play all."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from pxcache_addon.offline.audit.spending import Share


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
