"""One renewal: the reservation before it is sent, and what its reply costs and teaches."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from pxcache_core.costs import allowance, stops
from pxcache_core.costs.allowance import Obstacle, Outlay
from pxcache_core.costs.cache import CACHE_STATES
from pxcache_core.costs.lifetime import interval
from pxcache_core.costs.stops import Failure
from pxcache_core.diagnostics.branch_store import BRANCHES
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.diagnostics.renewals import Pause
from pxcache_core.diagnostics.synthetic import WorstCase, billed_usd, may_be_billed, synthetic_event
from pxcache_core.pipeline.synthetic import SyntheticRequest
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session

_LEAST_READ_SHARE = 0.9  # of the entry, for a renewal to count as a hit
_ABOUT_THE_KEY = (401, 402, 403, 429)
_PASSING = (409, 529)
_TIMEOUTS = (408, 499, 504, 524)


class Attempt(NamedTuple):
    """A renewal that has been reserved."""

    request: SyntheticRequest
    form: bytes  # a digest of the endpoint, the request's shape and how it limits its output
    worst: WorstCase
    reserved_usd: float
    at: float


class Result(NamedTuple):
    event: Event
    is_hit: bool
    is_refused: bool  # so the renewal's other form, if it has one, may be tried at once


@dataclass
class Renewing:
    """The renewals of one pause. The caller sends each between `begin` and `settle`, and stops unless it hit."""

    pause: Pause
    spent_usd: float = 0

    def begin(self, session: Session, at: float, *, is_trial: bool = False) -> Attempt | Obstacle | None:
        """Reserve the next renewal. Return None if an earlier failure or the pause's cap rules it out.

        A trial is a renewal to an endpoint that has not just answered one well. Unless the host is known to keep to a
        limit on output, it reserves a whole reply too.
        """
        pause = self.pause
        usual = digest(pause.endpoint, pause.renewal.shape)
        fallback = digest(usual, "fallback")
        stops.expect(session, pause.key, pause.endpoint, usual, fallback)
        if stops.is_stopped(session, pause.key, at) or stops.is_stopped(session, pause.endpoint, at):
            return None
        worst = pause.worst
        if self.spent_usd + worst.usd(pause.model, at) > pause.caps.pause_usd:
            return None
        if not stops.is_stopped(session, usual, at):
            form, request = usual, pause.renewal.request
        elif pause.renewal.has_fallback and not stops.is_stopped(session, fallback, at):
            form, request = fallback, pause.renewal.fallback()
        else:
            return None
        if is_trial and not pause.model.host.trusts_model_id:
            worst = worst._replace(output=max(worst.output, pause.whole_reply))
        usd = worst.usd(pause.model, at)
        obstacle = allowance.reserve(session, pause.caps, usd, at, is_first=not self.spent_usd)
        return obstacle or Attempt(request, form, worst, usd, at)

    def settle(self, session: Session, attempt: Attempt, outcome: Outcome) -> Result:
        """Book a renewal that was sent, and stop what failed before its reservation is free for others."""
        pause = self.pause
        event = synthetic_event(pause.event, pause.model, outcome, attempt.at, attempt.worst)
        failure = _failure(pause, outcome)
        is_hit = failure is None and outcome.outcome == "ok"
        stops.expect(session, pause.key, pause.endpoint, attempt.form)
        if failure:
            _stop(session, pause, attempt, event, failure)
        elif is_hit:
            for subject in (pause.key, pause.endpoint, attempt.form):
                stops.note_success(session, subject, attempt.at)
        usd = billed_usd(event)
        cost = Outlay(pauses=int(usd > 0 and not self.spent_usd), usd=usd)
        open_until = _open_until(pause) if is_hit else 0  # what a failure cost is lost, whatever follows
        allowance.settle(session, attempt.reserved_usd, cost, attempt.at, open_until)
        self.spent_usd += usd
        if outcome.outcome == "ok" and outcome.reply.usage.input is not None:
            _note_warm(session, pause, event)
        return Result(event, is_hit, failure is Failure.REFUSED)


def _failure(pause: Pause, outcome: Outcome) -> Failure | None:
    """Return how a renewal went wrong. None is for a hit, and for a failure that was free and may soon pass."""
    status = outcome.status
    usage = outcome.reply.usage
    if not outcome.was_sent or status in _PASSING:
        return None
    if status in _ABOUT_THE_KEY:
        return Failure.DENIED
    if not may_be_billed(outcome):
        return Failure.REFUSED
    if (usage.output or 0) > pause.worst.output:
        return Failure.OVERRAN
    if outcome.outcome in ("rejected", "error") and status not in _TIMEOUTS:
        return Failure.BROKE
    if outcome.outcome != "ok" or usage.input is None:
        return Failure.UNANSWERED
    if not usage.read or usage.read + pause.model.cache.step < _LEAST_READ_SHARE * pause.cached:
        return Failure.MISSED
    return None


def _stop(session: Session, pause: Pause, attempt: Attempt, event: Event, failure: Failure) -> None:
    """Stop the renewals that would fail in the same way, and say so in the event."""
    if failure in (Failure.MISSED, Failure.DENIED):
        subject = pause.key
        stopped = "renewals with its key"
    elif failure is Failure.REFUSED:
        subject = attempt.form
        stopped = "renewals in that form"
    else:
        subject = pause.endpoint
        stopped = "renewals for that model there"
    stops.impose(session, subject, failure, attempt.at)
    event.warnings = [f"a renewal at {event.host} {failure}, so {stopped} stop for a while"]


def _open_until(pause: Pause) -> int:
    """Return when the last planned renewal's entry expires, rounded up so that many pauses share one such time."""
    end = pause.since + pause.renewals * interval(pause.lifetime) + pause.lifetime
    return math.ceil(math.ceil(end / pause.lifetime) * pause.lifetime)


def _note_warm(session: Session, pause: Pause, event: Event) -> None:
    """Store that the entry is warm from the renewal's time on, unless the conversation has gone on meanwhile."""
    branch = session.get(BRANCHES, pause.branch)
    if branch and branch.event == pause.history.event:
        cache = branch.sent_warmth.renewed(event.time, event.bill.billed_units if event.bill else 0)
        renewed = BRANCHES.record(branch.key, structs.replace(branch, sent_warmth=cache))
        session.put(pause.scope, renewed | CACHE_STATES.record(pause.turn_key, cache))
        event.cache_expires = cache.expires
