"""Limits the money that renewals spend: in one pause, in one day, and while they have not paid."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import Struct, structs

from pxcache_core.store.session import SHARED_SCOPE, Session, Table

_DAY_S = 86_400
_HALF_LIFE_S = 7 * _DAY_S
_UNLUCKY_PAUSES = 10  # a loss that is no more than the cost of this many renewed pauses may be bad luck


@dataclass(frozen=True)
class Caps:
    """The most renewals, and the most dollars for them."""

    pause_renewals: int
    pause_usd: float
    day_renewals: int
    day_usd: float

    def in_one_pause(self, usd: float) -> int:
        """Return how many renewals at this price one pause may have."""
        return math.floor(min(self.pause_renewals, self.pause_usd / usd if usd else math.inf))


class Spending(Struct, frozen=True):
    """What one user's renewals have cost and brought. The record fades, so that a loss stops them only for a time."""

    at: float = 0
    day_renewals: int = 0  # on the UTC day of `at`
    day_usd: float = 0
    pauses: float = 0  # that had a renewal
    spent_usd: float = 0
    recovered_usd: float = 0
    revision: int = 0

    def as_of(self, now: float) -> "Spending":
        now = max(now, self.at)
        kept = 0.5 ** ((now - self.at) / _HALF_LIFE_S)
        today = (self.day_renewals, self.day_usd) if now // _DAY_S == self.at // _DAY_S else (0, 0.0)
        return Spending(
            now, *today, self.pauses * kept, self.spent_usd * kept, self.recovered_usd * kept, self.revision
        )

    def obstacle(self, caps: Caps, usd: float, *, is_first: bool) -> str:
        """Return why a renewal at this price may not be sent, or "". A pause that has had one is seen through."""
        if self.day_renewals >= caps.day_renewals or self.day_usd + usd > caps.day_usd:
            return "renewals have reached their cap for the day (UTC)"
        if is_first and (self.spent_usd - self.recovered_usd) * self.pauses > _UNLUCKY_PAUSES * self.spent_usd:
            return "renewals have lately cost more than they recovered, so they stop until that record fades"
        return ""

    def with_cost(self, usd: float) -> "Spending":
        return structs.replace(self, day_usd=max(self.day_usd + usd, 0), spent_usd=max(self.spent_usd + usd, 0))


SPENDING = Table(b"K", Spending)  # one for each tenant, under the empty key; it may lag behind the revisions
_REVISIONS = Table(b"R", Spending, immutable=True)  # by number


def reserve(session: Session, caps: Caps, usd: float, now: float, *, is_first: bool) -> str:
    """Book a renewal at its expected price before it is sent, or return why it may not be."""

    def booked(record: Spending) -> Spending | str:
        if obstacle := record.obstacle(caps, usd, is_first=is_first):
            return obstacle
        counts = {"day_renewals": record.day_renewals + 1, "pauses": record.pauses + is_first}
        return structs.replace(record.with_cost(usd), **counts)

    return _update(session, now, booked)


def correct(session: Session, usd: float, now: float) -> None:
    """Book what a renewal cost over its expected price, which may be negative."""
    _update(session, now, lambda record: record.with_cost(usd))


def credit(session: Session, usd: float, now: float) -> None:
    """Book the price of a miss that renewals prevented."""
    _update(session, now, lambda record: structs.replace(record, recovered_usd=record.recovered_usd + usd))


def _update(session: Session, now: float, change: Callable[[Spending], Spending | str]) -> str:
    """Store a change to the newest record, or return why not.

    Each revision is added under the next free number, so two proxies cannot both take the last dollar.
    """
    record = session.get(SPENDING, b"") or Spending()
    while not session.fault:
        key = b"%d" % (record.revision + 1)
        session.reread(_REVISIONS, key)
        if newer := session.get(_REVISIONS, key):
            record = newer
        elif isinstance(changed := change(record.as_of(now)), str):
            return changed
        else:
            changed = structs.replace(changed, revision=record.revision + 1)
            if session.add(b"renewals %d" % (now // _DAY_S), _REVISIONS.record(key, changed)):
                session.put(SHARED_SCOPE, SPENDING.record(b"", changed))
                return ""
    return f"{session.fault.rstrip('.')}; renewals cannot be counted, so none is sent"
