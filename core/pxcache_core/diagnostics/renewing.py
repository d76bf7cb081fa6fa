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
from pxcache_core.diagnostics import output_limits
from pxcache_core.diagnostics.branch_store import BRANCHES
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.diagnostics.renewals import Pause
from pxcache_core.diagnostics.synthetic import WorstCase, billed_usd, may_be_billed, synthetic_event
from pxcache_core.pipeline.synthetic import Form, SyntheticRequest
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session

_LEAST_READ_SHARE = 0.9  # of the entry, for a renewal to count as a hit
_LIMIT_TEST_OUTPUT = 4096  # tokens; the answer takes about 150, and the model may think first
_ABOUT_THE_FORM = (Failure.REFUSED, Failure.INCONCLUSIVE)
_ABOUT_THE_KEY = (401, 402, 403, 429)
_PASSING = (409, 529)
_TIMEOUTS = (408, 499, 504, 524)


class Attempt(NamedTuple):
    """A request that has been reserved: a renewal, or the test of its limit on output that has to come first."""

    request: SyntheticRequest
    form: Form
    is_limit_test: bool
    worst: WorstCase
    reserved_usd: float
    at: float


class Result(NamedTuple):
    event: Event
    is_hit: bool
    is_trusted: bool  # it hit under a limit that is known to hold, so others like it may go side by side
    is_pending: bool  # the renewal is still due: this was a limit test, or the other form may be taken


class _Subjects(NamedTuple):
    """The digests under which the ledger holds what is known of one form of a renewal."""

    form: bytes  # for its stop
    limit_test: bytes  # for its test's stop
    proof: bytes  # that its limit holds; a gateway may route each key and each path elsewhere

    @classmethod
    def of(cls, pause: Pause, form: Form) -> "_Subjects":
        name = digest(pause.endpoint, pause.renewal.shape)
        if form.is_fallback:
            name = digest(name, "fallback")
        proof = digest(name, pause.key, pause.renewal.request.path)
        return cls(name, digest(proof, "limit test"), proof)


@dataclass
class Renewing:
    """The renewals of one pause. The caller sends each between `begin` and `settle`, and stops unless it hit."""

    pause: Pause
    spent_usd: float = 0

    def begin(self, session: Session, at: float) -> Attempt | Obstacle | None:
        """Reserve the next request. Return None if an earlier failure or the pause's cap rules it out."""
        pause = self.pause
        stops.expect(session, pause.key, pause.endpoint)
        for form in pause.renewal.forms:
            subjects = _Subjects.of(pause, form)
            stops.expect(session, subjects.form, subjects.limit_test)
        if stops.is_stopped(session, pause.key, at) or stops.is_stopped(session, pause.endpoint, at):
            return None
        if not self._fits(pause.worst, at):
            return None
        for form in pause.renewal.forms:
            if begun := self._begin_in_form(session, form, at):
                return begun
        return None

    def _begin_in_form(self, session: Session, form: Form, at: float) -> Attempt | Obstacle | None:
        """Reserve the renewal in one form, with a whole reply unless its limit is known to hold.

        If a whole reply does not fit under the caps, reserve a test of the limit in its place.
        """
        pause = self.pause
        subjects = _Subjects.of(pause, form)
        if stops.is_stopped(session, subjects.form, at):
            return None
        if pause.model.host.first_party or output_limits.is_proven(session, subjects.proof, at):
            return self._reserve(session, form, pause.worst, at)
        begun = self._reserve(session, form, pause.worst._replace(output=pause.whole_reply), at)
        if begun is not None and begun is not Obstacle.DAY_CAP:
            return begun
        if stops.is_stopped(session, subjects.limit_test, at):
            return None
        test = pause.renewal.limit_test(form)
        worst = pause.worst._replace(tokens=len(test.body), output=_LIMIT_TEST_OUTPUT)  # no token is under a byte
        return self._reserve(session, form, worst, at, test) or begun

    def _reserve(
        self, session: Session, form: Form, worst: WorstCase, at: float, test: SyntheticRequest | None = None
    ) -> Attempt | Obstacle | None:
        """Reserve the renewal, or the `test` in its place. Return None if that would pass the pause's cap."""
        if not self._fits(worst, at):
            return None
        usd = worst.usd(self.pause.model, at)
        if obstacle := allowance.reserve(session, self.pause.caps, usd, at, is_first=not self.spent_usd):
            return obstacle
        return Attempt(test or self.pause.renewal.in_form(form), form, test is not None, worst, usd, at)

    def _fits(self, worst: WorstCase, at: float) -> bool:
        return self.spent_usd + worst.usd(self.pause.model, at) <= self.pause.caps.pause_usd

    def settle(self, session: Session, attempt: Attempt, outcome: Outcome) -> Result:
        """Book a request that was sent, and stop what failed before its reservation is free for others."""
        pause = self.pause
        subjects = _Subjects.of(pause, attempt.form)
        event = synthetic_event(pause.event, pause.model, outcome, attempt.at, attempt.worst)
        failure = _failure(pause, attempt, outcome)
        has_succeeded = failure is None and outcome.outcome == "ok"
        own_subject = subjects.limit_test if attempt.is_limit_test else subjects.form
        stops.expect(session, pause.key, pause.endpoint, own_subject)
        if failure:
            _stop(session, pause, attempt, own_subject, event, failure)
        elif has_succeeded and attempt.is_limit_test:
            stops.note_success(session, own_subject, attempt.at)
        elif has_succeeded:
            for subject in (pause.key, pause.endpoint, own_subject):
                stops.note_success(session, subject, attempt.at)
        limit_holds = pause.model.host.first_party
        if not limit_holds and may_be_billed(outcome):
            limit_holds = outcome.outcome == "ok" and output_limits.was_kept(attempt.form, outcome.reply)
            output_limits.note(session, subjects.proof, attempt.at, was_kept=limit_holds)
        self._book(session, attempt, billed_usd(event), has_succeeded=has_succeeded)
        if attempt.is_limit_test:
            is_pending = has_succeeded or failure in _ABOUT_THE_FORM
            return Result(event, is_hit=False, is_trusted=False, is_pending=is_pending)
        if outcome.outcome == "ok" and outcome.reply.usage.input is not None:
            _note_warm(session, pause, event)
        is_trusted = has_succeeded and limit_holds
        return Result(event, is_hit=has_succeeded, is_trusted=is_trusted, is_pending=failure in _ABOUT_THE_FORM)

    def _book(self, session: Session, attempt: Attempt, usd: float, *, has_succeeded: bool) -> None:
        cost = Outlay(pauses=int(usd > 0 and not self.spent_usd), usd=usd)
        open_until = _open_until(self.pause) if has_succeeded else 0  # what a failure cost is lost, whatever follows
        allowance.settle(session, attempt.reserved_usd, cost, attempt.at, open_until)
        self.spent_usd += usd


def _failure(pause: Pause, attempt: Attempt, outcome: Outcome) -> Failure | None:
    """Return how a request went wrong. None is for a success, and for a failure that was free and may soon pass."""
    status = outcome.status
    usage = outcome.reply.usage
    if not outcome.was_sent or status in _PASSING:
        return None
    if status in _ABOUT_THE_KEY:
        return Failure.DENIED
    if not may_be_billed(outcome):
        return Failure.REFUSED
    if output_limits.was_ignored(attempt.form, outcome.reply):
        return Failure.OVERRAN
    if outcome.outcome in ("rejected", "error") and status not in _TIMEOUTS:
        return Failure.BROKE
    if outcome.outcome != "ok" or usage.input is None:
        return Failure.UNANSWERED
    if attempt.is_limit_test:
        return None if output_limits.was_kept(attempt.form, outcome.reply) else Failure.INCONCLUSIVE
    if not usage.read or usage.read + pause.model.cache.step < _LEAST_READ_SHARE * pause.cached:
        return Failure.MISSED
    return None


def _stop(session: Session, pause: Pause, attempt: Attempt, own_subject: bytes, event: Event, failure: Failure) -> None:
    """Stop the requests that would fail in the same way, and say so in the event."""
    if failure in (Failure.MISSED, Failure.DENIED):
        subject = pause.key
        stopped = "renewals with its key"
    elif failure in _ABOUT_THE_FORM:
        subject = own_subject
        stopped = "renewals that need that test" if attempt.is_limit_test else "renewals in that form"
    else:
        subject = pause.endpoint
        stopped = "renewals for that model there"
    stops.impose(session, subject, failure, attempt.at)
    request = "a test of the limit on output" if attempt.is_limit_test else "a renewal"
    event.warnings = [f"{request} at {event.host} {failure}, so {stopped} stop for a while"]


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
