"""Limits the money that pxcache's own requests spend in a day (UTC), for each store and tenant.

A request is booked at the most that it can cost before it is sent, and gets back what it did not use. So the cap holds
however many requests are under way, and a proxy that dies meanwhile leaves the worst case on the books.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct, field, structs

from pxcache_core.store.table import Table
from pxcache_core.store.view import LedgerView

_DAY_S = 86_400
_HALF_LIFE_S = 7 * _DAY_S
_UNLUCKY_PAUSES = 10  # A loss that is no more than the cost of this many renewed pauses may be bad luck.


class Obstacle(StrEnum):
    """Why a request may not be sent. The values are the warnings that renewals give."""

    DAY_CAP = "renewals have reached their cap for the day (UTC)"
    RESERVED = "the rest of the day's cap for renewals is reserved for some that have not been answered"
    LOSS = "renewals have lately cost more than they recovered, so they stop until that record fades"
    NO_LEDGER = "the ledger cannot count renewals, so none is sent"


@dataclass(frozen=True)
class Caps:
    """The most renewals in one pause and in one day, and the most dollars for them."""

    pause_renewals: int
    pause_usd: float
    day_renewals: int
    day_usd: float

    def in_one_pause(self, usd: float, miss_usd: float) -> int:
        """Return how many renewals at `usd` each fit in one pause, even if the last misses and costs `miss_usd`."""
        if miss_usd > self.pause_usd:
            return 0
        if not usd:
            return self.pause_renewals
        hits = math.floor((self.pause_usd - miss_usd) / usd)
        return min(self.pause_renewals, hits + 1)


class Outlay(Struct, frozen=True, array_like=True):
    """What was spent on some pauses."""

    pauses: float = 0
    usd: float = 0

    def __add__(self, other: "Outlay") -> "Outlay":
        return Outlay(self.pauses + other.pauses, self.usd + other.usd)


class Balance(Struct, frozen=True):
    """What a budget has spent on the day of `at`, and what renewals have cost and saved over the last weeks.

    The totals over weeks fade by half in a week, so that a loss stops renewals only for a time.
    """

    at: float = 0
    revision: int = 0  # the number of changes on that day
    day_requests: int = field(default=0, name="day_renewals")
    day_usd: float = 0
    reserved_usd: float = 0  # the part of `day_usd` that is for requests under way
    pauses: float = 0  # the pauses that had a renewal and are over
    spent_usd: float = 0  # on those pauses
    recovered_usd: float = 0
    open_pauses: dict[int, Outlay] = {}  # by the time at which their cache entries expire

    def as_of(self, now: float) -> "Balance":
        """Return the balance at another time. That may be an earlier one, since a clock can be put back."""
        same_day = self if _day_of(now) == _day_of(self.at) else Balance()
        kept = 0.5 ** (max(now - self.at, 0) / _HALF_LIFE_S)
        ended = sum((outlay for end, outlay in self.open_pauses.items() if end < now), Outlay())
        return structs.replace(
            same_day,
            at=now,
            pauses=(self.pauses + ended.pauses) * kept,
            spent_usd=(self.spent_usd + ended.usd) * kept,
            recovered_usd=self.recovered_usd * kept,
            open_pauses={end: outlay for end, outlay in self.open_pauses.items() if end >= now},
        )

    @property
    def shows_a_loss(self) -> bool:
        return (self.spent_usd - self.recovered_usd) * self.pauses > _UNLUCKY_PAUSES * self.spent_usd


_REVISIONS = Table(b"R", Balance, immutable=True)  # by budget, day and number
_LATEST = Table(b"K", Balance)  # by budget; it may lag behind the revisions
_RUNNING_TOTALS = Table(b"$", float, immutable=True)  # by day and number: how earlier releases counted shadow checks


@dataclass(frozen=True)
class DailyBudget:
    """One account in the ledger. All proxies that share the ledger count together."""

    name: bytes  # starts its keys

    def reserve(
        self,
        view: LedgerView,
        usd: float,
        now: float,
        *,
        most_usd: float,
        most_requests: float = math.inf,
        unless_at_a_loss: bool = False,
    ) -> Obstacle | None:
        """Book a request at the most that it can cost. Return None if it may be sent, and otherwise why not."""

        def reserved(balance: Balance) -> Balance | Obstacle:
            if balance.day_requests >= most_requests or balance.day_usd - balance.reserved_usd + usd > most_usd:
                return Obstacle.DAY_CAP
            if unless_at_a_loss and balance.shows_a_loss:
                return Obstacle.LOSS
            if balance.day_usd + usd > most_usd:
                return Obstacle.RESERVED
            return structs.replace(
                balance,
                day_requests=balance.day_requests + 1,
                day_usd=balance.day_usd + usd,
                reserved_usd=balance.reserved_usd + usd,
            )

        return self._update(view, now, reserved)

    def settle(
        self, view: LedgerView, reserved_usd: float, cost: Outlay, reserved_at: float, open_until: int = 0
    ) -> None:
        """Replace a reservation by the real cost. That counts towards a loss only after the time `open_until`."""

        def settled(balance: Balance) -> Balance:
            outlay = balance.open_pauses.get(open_until, Outlay()) + cost
            return structs.replace(
                balance,
                day_usd=max(balance.day_usd - reserved_usd, 0) + cost.usd,
                reserved_usd=max(balance.reserved_usd - reserved_usd, 0),
                open_pauses=balance.open_pauses | {open_until: outlay},
            )

        self._update(view, reserved_at, settled)

    def credit(self, view: LedgerView, usd: float, now: float) -> None:
        """Book the price of a cache miss that renewals prevented."""
        self._update(view, now, lambda balance: structs.replace(balance, recovered_usd=balance.recovered_usd + usd))

    def _update(self, view: LedgerView, now: float, change: Callable[[Balance], Balance | Obstacle]) -> Obstacle | None:
        """Store a change to the day's newest balance, or return why not.

        Each revision is added under the day's next free number, so two proxies cannot both take the last dollar. Each
        day has its own numbers, so a proxy whose clock shows another date neither resets today's count nor uses it up.
        """
        balance = (view.get(_LATEST, self.name) or Balance()).as_of(now)
        if self == SHADOW_CHECKS and balance.revision == 0:
            balance = structs.replace(balance, day_usd=_spent_by_earlier_releases(view, now))
        while not view.fault:
            key = self.name + b"%d/%d" % (_day_of(now), balance.revision + 1)
            view.reread(_REVISIONS, key)
            newer = view.get(_REVISIONS, key)
            if newer:
                balance = newer.as_of(now)
                continue
            changed = change(balance)
            if isinstance(changed, Obstacle):
                return changed
            changed = structs.replace(changed, revision=balance.revision + 1)
            if not view.fault and view.add(day_scope(now), _REVISIONS.record(key, changed)):
                view.put(day_scope(now), _LATEST.record(self.name, changed))
                return None
        return Obstacle.NO_LEDGER


RENEWALS = DailyBudget(b"")
SHADOW_CHECKS = DailyBudget(b"shadow ")


def day_scope(at: float) -> bytes:
    """Return the ledger scope of what was spent on that day. A purge keeps today's, or it would reset the caps."""
    return b"spending of day %d" % _day_of(at)


def _day_of(at: float) -> int:
    return int(at // _DAY_S)


def _spent_by_earlier_releases(view: LedgerView, now: float) -> float:
    """Return what shadow checks cost on this day before an upgrade."""
    total = 0.0
    for number in itertools.count():
        stored = view.get(_RUNNING_TOTALS, b"%d/%d" % (_day_of(now), number))
        if stored is None:
            break
        total = stored
    return total
