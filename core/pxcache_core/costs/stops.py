"""Remembers that a request of pxcache's own went wrong, so that no proxy sends its like again for a while."""

from enum import StrEnum

from msgspec import Struct

from pxcache_core.costs.spending import day_scope
from pxcache_core.store.session import Session, Table

_HOUR_S = 3600
_DAY_S = 24 * _HOUR_S
_WEEK_S = 7 * _DAY_S


class Failure(StrEnum):
    """How a request went wrong. The value completes the sentence "A renewal ..."."""

    MISSED = "found its cache entry gone"
    DENIED = "was denied or put off"
    BROKE = "met a fault of the provider"
    UNANSWERED = "got no reply that says what it cost"
    REFUSED = "was refused"
    OVERRAN = "drew a longer reply than it allowed"
    INCONCLUSIVE = "did not show that the limit holds"


_FIRST_STOP_S = {
    Failure.MISSED: _HOUR_S,
    Failure.DENIED: _HOUR_S / 4,
    Failure.BROKE: _HOUR_S,
    Failure.UNANSWERED: _DAY_S,
    Failure.REFUSED: _DAY_S,
    Failure.OVERRAN: _WEEK_S,
    Failure.INCONCLUSIVE: _DAY_S,
}


class Stop(Struct, frozen=True):
    since: float = 0
    seconds: float = 0

    def holds(self, now: float) -> bool:
        """Return whether the stop is in force. One that was set by a clock far ahead of this one is not."""
        return abs(now - self.since) < self.seconds


_STOPS = Table(b"X", Stop)  # by a digest of what is stopped: a key, an endpoint, or one form of request to it


def is_stopped(session: Session, subject: bytes, now: float) -> bool:
    stop = session.get(_STOPS, subject)
    return stop is not None and stop.holds(now)


def expect(session: Session, *subjects: bytes) -> None:
    """Queue the stops of these subjects, so that one trip to the ledger reads them all."""
    session.expect(_STOPS, *subjects)


def impose(session: Session, subject: bytes, failure: Failure, now: float) -> None:
    """Stop a subject. If it has had no success since its last stop, this one lasts four times as long, up to a week."""
    last = session.get(_STOPS, subject) or Stop()
    growth = 1 if last.holds(now) else 4  # a request that was already under way is no new failure
    seconds = max(_FIRST_STOP_S[failure], min(growth * last.seconds, _WEEK_S))
    session.put(day_scope(now), _STOPS.record(subject, Stop(now, seconds)))


def note_success(session: Session, subject: bytes, now: float) -> None:
    """Forget a subject's stop if it has ended, so that the next one is short again."""
    last = session.get(_STOPS, subject) or Stop()
    if last.seconds and not last.holds(now):
        session.put(day_scope(now), _STOPS.record(subject, Stop()))
