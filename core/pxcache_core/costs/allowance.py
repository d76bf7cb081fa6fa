"""Limits the money that renewals spend: in one pause, in one day, and while they have not paid.

A renewal is booked at the most that it can cost before it is sent, and gets back what it did not use. So the day's cap
holds however many renewals are under way, and a proxy that dies meanwhile leaves the worst case on the books.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct, structs

from pxcache_core.costs.spending import day_of, day_scope
from pxcache_core.store.session import Session, Table

_HALF_LIFE_S = 7 * 86_400
_UNLUCKY_PAUSES = 10  # a loss that is no more than the cost of this many renewed pauses may be bad luck


class Obstacle(StrEnum):
    """Why a renewal may not be sent."""

    DAY_CAP = "renewals have reached their cap for the day (UTC)"
    RESERVED = "the rest of the day's cap for renewals is reserved for some that have not been answered"
    LOSS = "renewals have lately cost more than they recovered, so they stop until that record fades"
    NO_LEDGER = "the ledger cannot count renewals, so none is sent"


@dataclass(frozen=True)
class Caps:
    """The most renewals, and the most dollars for them."""

    pause_renewals: int
    pause_usd: float
    day_renewals: int
    day_usd: float

    def in_one_pause(self, usd: float, miss_usd: float) -> int:
        """Return how many renewals at `usd` each fit in one pause, even if the last misses and costs `miss_usd`."""
        if miss_usd > self.pause_usd:
            return 0
        hits = (self.pause_usd - miss_usd) / usd if usd else math.inf
        return math.floor(min(self.pause_renewals, hits + 1))


class Outlay(Struct, frozen=True, array_like=True):
    """What was spent on some pauses."""

    pauses: float = 0
    usd: float = 0

    def __add__(self, other: "Outlay") -> "Outlay":
        return Outlay(self.pauses + other.pauses, self.usd + other.usd)


class Spending(Struct, frozen=True):
    """What one user's renewals have cost and brought. The record fades, so that a loss stops them only for a time."""

    at: float = 0
    day_renewals: int = 0  # on the UTC day of `at`
    day_usd: float = 0
    pauses: float = 0  # that had a renewal, and are over
    spent_usd: float = 0  # on those
    recovered_usd: float = 0
    revision: int = 0  # counts the changes on that day
    reserved_usd: float = 0  # the part of `day_usd` that is for renewals under way
    open_pauses: dict[int, Outlay] = {}  # by the time after which their entries can no longer be read

    def as_of(self, now: float) -> "Spending":
        """Return the record at another time. That may be an earlier one, since a clock can be put back."""
        kept = 0.5 ** (max(now - self.at, 0) / _HALF_LIFE_S)
        ended = sum((outlay for end, outlay in self.open_pauses.items() if end < now), Outlay())
        return structs.replace(
            self if day_of(now) == day_of(self.at) else Spending(),
            at=now,
            pauses=(self.pauses + ended.pauses) * kept,
            spent_usd=(self.spent_usd + ended.usd) * kept,
            recovered_usd=self.recovered_usd * kept,
            open_pauses={end: outlay for end, outlay in self.open_pauses.items() if end >= now},
        )

    def obstacle(self, caps: Caps, usd: float, *, is_first: bool) -> Obstacle | None:
        """Return why a renewal that may cost this much cannot be sent. A loss stops only a pause that has had none."""
        if self.day_renewals >= caps.day_renewals or self.day_usd - self.reserved_usd + usd > caps.day_usd:
            return Obstacle.DAY_CAP
        if is_first and (self.spent_usd - self.recovered_usd) * self.pauses > _UNLUCKY_PAUSES * self.spent_usd:
            return Obstacle.LOSS
        if self.day_usd + usd > caps.day_usd:
            return Obstacle.RESERVED
        return None


SPENDING = Table(b"K", Spending)  # one for each tenant, under the empty key; it may lag behind the revisions
_REVISIONS = Table(b"R", Spending, immutable=True)  # by day and number


def reserve(session: Session, caps: Caps, usd: float, now: float, *, is_first: bool) -> Obstacle | None:
    """Book a renewal at the most that it can cost, or return why it may not be sent."""

    def booked(record: Spending) -> Spending | Obstacle:
        return record.obstacle(caps, usd, is_first=is_first) or structs.replace(
            record,
            day_renewals=record.day_renewals + 1,
            day_usd=record.day_usd + usd,
            reserved_usd=record.reserved_usd + usd,
        )

    return _update(session, now, booked)


def settle(session: Session, reserved_usd: float, cost: Outlay, reserved_at: float, open_until: int) -> None:
    """Replace a reservation by what the renewal cost. That counts towards a loss only after `open_until`."""

    def settled(record: Spending) -> Spending:
        outlay = record.open_pauses.get(open_until, Outlay()) + cost
        return structs.replace(
            record,
            day_usd=max(record.day_usd - reserved_usd, 0) + cost.usd,
            reserved_usd=max(record.reserved_usd - reserved_usd, 0),
            open_pauses=record.open_pauses | {open_until: outlay},
        )

    _update(session, reserved_at, settled)


def credit(session: Session, usd: float, now: float) -> None:
    """Book the price of a miss that renewals prevented."""
    _update(session, now, lambda record: structs.replace(record, recovered_usd=record.recovered_usd + usd))


def _update(session: Session, now: float, change: Callable[[Spending], Spending | Obstacle]) -> Obstacle | None:
    """Store a change to the day's newest record, or return why not.

    Each revision is added under the day's next free number, so two proxies cannot both take the last dollar. Each day
    has its own numbers, so a proxy whose clock shows another date neither resets today's count nor uses it up.
    """
    record = (session.get(SPENDING, b"") or Spending()).as_of(now)
    while not session.fault:
        key = b"%d/%d" % (day_of(now), record.revision + 1)
        session.reread(_REVISIONS, key)
        if newer := session.get(_REVISIONS, key):
            record = newer.as_of(now)
            continue
        changed = change(record)
        if isinstance(changed, Obstacle):
            return changed
        changed = structs.replace(changed, revision=record.revision + 1)
        if not session.fault and session.add(day_scope(now), _REVISIONS.record(key, changed)):
            session.put(day_scope(now), SPENDING.record(b"", changed))
            return None
    return Obstacle.NO_LEDGER
