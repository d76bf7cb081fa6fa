"""Chooses the logs to simulate when there are too many requests for all."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from typing import NamedTuple

from pxcache_addon.offline.audit.recorded import Share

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
    lined_up = sorted(
        (one for one in shares if one.input_usd), key=lambda one: (one.agent, one.lost_usd / one.input_usd)
    )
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

    return picks(bisect_right(range(1, most_requests + 1), most_requests, key=size))
