"""Adds up what the logs record: the bill and the misses, with each reply counted once."""

import heapq
from array import array
from collections import defaultdict
from dataclasses import dataclass, field, fields
from typing import NamedTuple

from pxcache_addon.offline.audit.misses import Loss
from pxcache_addon.offline.audit.scanning import Row, Scan
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.reporting.figures import Amount
from pxcache_core.diagnostics.causes import Cause

GROUPINGS = ("day", "project", "model", "agent")

_MOST_MISSES = 10


@dataclass(slots=True)
class Spend:
    """Sums over replies. The dollars leave out the `unpriced` ones."""

    requests: int = 0
    fresh: int = 0
    read: int = 0
    written: int = 0
    output: int = 0
    input_usd: float = 0.0
    output_usd: float = 0.0
    lost_usd: float = 0.0  # the part of `input_usd` that misses added
    unpriced: int = 0

    def __add__(self, other: "Spend") -> "Spend":
        return Spend(*(getattr(self, each.name) + getattr(other, each.name) for each in fields(self)))

    def add(self, row: Row) -> None:
        self.requests += 1
        self.fresh += row.fresh
        self.read += row.read
        self.written += row.written
        self.output += row.output
        self.input_usd += row.input_usd or 0
        self.output_usd += row.output_usd or 0
        self.lost_usd += (row.loss and row.loss.usd) or 0
        self.unpriced += row.input_usd is None

    def complete(self, row: Row, counted: int) -> None:
        """Add a reply's output beyond that of an earlier copy, which was made while the reply was still coming."""
        if row.output > counted:
            self.output += row.output - counted
            self.output_usd += (row.output_usd or 0) * (1 - counted / row.output)

    @property
    def input(self) -> int:
        return self.fresh + self.read + self.written

    @property
    def usd(self) -> float | None:
        return None if self.unpriced == self.requests > 0 else self.input_usd + self.output_usd

    @property
    def hit_rate(self) -> float | None:
        return self.read / self.input if self.input else None

    @property
    def amount(self) -> Amount:
        return Amount(self.requests, self.input + self.output, self.usd, self.unpriced)


class Missed(NamedTuple):
    """A miss, with when and where it happened."""

    loss: Loss
    at: float
    project: str
    model: str
    place: str  # in a log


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


class Recorded:
    """The sums of all logs, which must be added oldest first."""

    def __init__(self) -> None:
        self.problems: list[str] = []
        self.shares: list[Share] = []
        self.subscriptions: set[str] = set()  # the conversations that a subscription paid for
        self._spends: dict[tuple[str, str, str, str], Spend] = defaultdict(Spend)  # by all of `GROUPINGS`
        self._causes: dict[Cause, Amount] = defaultdict(Amount)
        self._dearest: list[tuple[tuple[float, int, int], Missed]] = []  # a heap
        self._outputs: dict[int, int] = {}  # of every reply so far, by key

    def add(self, scan: Scan) -> None:
        share, own = Share(scan.log, scan.agent, scan.conversation), array("Q")
        for row in scan.rows():
            spend, counted = self._spends[row.day, row.project, row.model, scan.agent], self._outputs.get(row.key)
            if counted is None:
                spend.add(row)
                own.append(row.key)
                share.requests += 1
                share.input_usd += row.input_usd or 0
                if row.loss:
                    share.lost_usd += row.loss.usd or 0
                    self._add_miss(Missed(row.loss, row.at, row.project, row.model, f"{scan.log}:{row.line}"), row.key)
            else:
                share.repeats.add(row.key)
                spend.complete(row, counted)
            self._outputs[row.key] = max(row.output, counted or 0)
        share.repeats.difference_update(own)
        if share.requests:
            self.shares.append(share)
        if scan.problem:
            self.problems.append(scan.problem)
        if scan.subscription:
            self.subscriptions.add(scan.conversation)

    def _add_miss(self, missed: Missed, key: int) -> None:
        lost = Amount.of(missed.loss.tokens, missed.loss.usd)
        self._causes[missed.loss.cause] += lost
        push = heapq.heappush if len(self._dearest) < _MOST_MISSES else heapq.heappushpop
        push(self._dearest, ((*lost.rank, key), missed))

    @property
    def total(self) -> Spend:
        return sum(self._spends.values(), Spend())

    def by(self, grouping: str) -> dict[str, Spend]:
        """Return the sums by one of `GROUPINGS`: days newest first, the others dearest first."""
        groups: dict[str, Spend] = defaultdict(Spend)
        for key, spend in self._spends.items():
            if spend.requests or spend.output:
                groups[key[GROUPINGS.index(grouping)]] += spend
        if grouping == "day":
            return dict(sorted(groups.items(), reverse=True))
        return dict(sorted(groups.items(), key=lambda group: group[1].amount.rank, reverse=True))

    @property
    def causes(self) -> dict[Cause, Amount]:
        """Return the cost of misses by cause, dearest first."""
        return dict(sorted(self._causes.items(), key=lambda cause: cause[1].rank, reverse=True))

    @property
    def lost(self) -> Amount:
        return sum(self._causes.values(), Amount())

    @property
    def dearest(self) -> list[Missed]:
        return [missed for _, missed in sorted(self._dearest, reverse=True)]
