"""Adds up the replies of all logs as events, and counts each once however often it was copied."""

import heapq
from array import array
from collections import defaultdict
from dataclasses import dataclass, field

from pxcache_addon.offline.audit.scanning import BilledReply, Scan
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.reporting.figures import Amount, Figures, figures_of, local_day

GROUPINGS = ("day", "project", "model", "agent")

_MOST_MISSES = 10


@dataclass
class Share:
    """One log's part of the bill."""

    log: Log
    agent: str
    conversation: str
    requests: int = 0
    input_usd: float = 0.0
    lost_usd: float = 0.0
    repeats: set[int] = field(default_factory=set)  # the keys of its replies that an earlier log holds


class LoggedSpending:
    """The sums of all logs, which must be added oldest first."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.shares: list[Share] = []
        self.subscriptions: set[str] = set()  # the conversations that a subscription paid for
        self._sums: dict[tuple[str, str, str, str], Figures] = defaultdict(Figures)  # by all of `GROUPINGS`
        self._outputs: dict[int, int] = {}  # the output tokens of every reply so far, by key
        self._dearest: list[tuple[tuple[float, int, int], Log, BilledReply]] = []  # a heap of misses

    def add(self, scan: Scan) -> None:
        share = Share(scan.log, scan.agent, scan.conversation)
        own_keys = array("Q")
        for reply in scan.replies():
            counted_output = self._outputs.get(reply.key)
            if counted_output is None:
                own_keys.append(reply.key)
                self._add_to_share(share, reply)
                figures = figures_of(reply.as_event())
            else:
                share.repeats.add(reply.key)
                if reply.output <= counted_output:
                    continue
                figures = _further_output(reply, counted_output)
            self._outputs[reply.key] = reply.output
            self._sums[local_day(reply.at), reply.project, reply.model, scan.agent] += figures
        share.repeats.difference_update(own_keys)
        if share.requests:
            self.shares.append(share)
        if scan.problem:
            self.problems.append(scan.problem)
        if scan.subscription:
            self.subscriptions.add(scan.conversation)

    def _add_to_share(self, share: Share, reply: BilledReply) -> None:
        share.requests += 1
        share.input_usd += reply.input_usd or 0
        if reply.miss:
            lost_usd = reply.miss.lost_usd or 0.0
            share.lost_usd += lost_usd
            heapq.heappush(self._dearest, ((lost_usd, reply.miss.lost_tokens, reply.key), share.log, reply))
            if len(self._dearest) > _MOST_MISSES:
                heapq.heappop(self._dearest)

    @property
    def total(self) -> Figures:
        total = Figures()
        for figures in self._sums.values():
            total += figures
        return total

    def by(self, grouping: str) -> dict[str, Figures]:
        """Return the sums by one of `GROUPINGS`: days newest first, the others dearest first."""
        groups: dict[str, Figures] = defaultdict(Figures)
        for names, figures in self._sums.items():
            groups[names[GROUPINGS.index(grouping)]] += figures
        if grouping == "day":
            return dict(sorted(groups.items(), reverse=True))
        return dict(sorted(groups.items(), key=lambda group: whole_bill(group[1]).rank, reverse=True))

    @property
    def dearest_misses(self) -> list[tuple[Log, BilledReply]]:
        return [(log, reply) for _, log, reply in sorted(self._dearest, reverse=True)]


def whole_bill(figures: Figures) -> Amount:
    """Return the tokens and dollars of input and output together."""
    tokens = figures.input_tokens + figures.output.tokens
    return Amount(figures.requests, tokens, figures.whole_bill_usd, figures.billed.unpriced)


def _further_output(reply: BilledReply, counted: int) -> Figures:
    """Return a reply's output beyond that of an earlier copy, which was made while the reply was still coming."""
    usd = (reply.output_usd or 0) * (1 - counted / reply.output)
    return Figures(output=Amount(0, reply.output - counted, usd))
