"""Remembers that a request of pxcache's own went wrong, so that no proxy sends its like again for a while."""

from enum import StrEnum

from msgspec import Struct

from pxcache_core.costs.budget import day_scope
from pxcache_core.store.table import Table
from pxcache_core.store.view import LedgerView

_HOUR_S = 3600
_DAY_S = 24 * _HOUR_S
_WEEK_S = 7 * _DAY_S


class RequestFailure(StrEnum):
    """How a request went wrong. The value completes the sentence "A renewal ..."."""

    MISSED = "found its cache entry gone"
    DENIED = "was denied or put off"
    BROKE = "met a fault of the provider"
    UNANSWERED = "got no reply that says what it cost"
    REFUSED = "was refused"
    OVERRAN = "drew a longer reply than it allowed"
    INCONCLUSIVE = "did not show that the limit holds"


_FIRST_STOP_S = {
    RequestFailure.MISSED: _HOUR_S,
    RequestFailure.DENIED: _HOUR_S / 4,
    RequestFailure.BROKE: _HOUR_S,
    RequestFailure.UNANSWERED: _DAY_S,
    RequestFailure.REFUSED: _DAY_S,
    RequestFailure.OVERRAN: _WEEK_S,
    RequestFailure.INCONCLUSIVE: _DAY_S,
}


class Stop(Struct, frozen=True):
    """A time for which some of pxcache's own requests may not be sent."""

    since: float = 0
    seconds: float = 0

    def holds(self, now: float) -> bool:
        """Return whether the stop is in force. One that was set by a clock far ahead of this one is not."""
        return abs(now - self.since) < self.seconds


_STOPS = Table(b"X", Stop)  # by a digest of what is stopped: a key, an endpoint, or one form of request to it


def is_stopped(view: LedgerView, now: float, *subjects: bytes) -> bool:
    """Return whether any of these subjects is stopped."""
    return any(stop.holds(now) for stop in view.get_many(_STOPS, subjects).values())


def impose(view: LedgerView, subject: bytes, failure: RequestFailure, now: float) -> None:
    """Stop a subject. If it has had no success since its last stop, this one lasts four times as long, up to a week."""
    last = view.get(_STOPS, subject) or Stop()
    growth = 1 if last.holds(now) else 4  # A request that was already under way is no new failure.
    seconds = max(_FIRST_STOP_S[failure], min(growth * last.seconds, _WEEK_S))
    view.put(day_scope(now), _STOPS.record(subject, Stop(now, seconds)))


def note_success(view: LedgerView, now: float, *subjects: bytes) -> None:
    """Forget the stops of these subjects that have ended, so that the next ones are short again."""
    for subject, last in view.get_many(_STOPS, subjects).items():
        if last.seconds and not last.holds(now):
            view.put(day_scope(now), _STOPS.record(subject, Stop()))
