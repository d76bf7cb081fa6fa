"""From a client's bytes to the bytes that go out, falling back whenever anything is in doubt."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum

from pxcache_core import wire
from pxcache_core.assemble import View
from pxcache_core.jsonio import Document, Unreadable
from pxcache_core.ledger import records
from pxcache_core.ledger.records import Turn
from pxcache_core.ledger.session import Session
from pxcache_core.ledger.thread import Forms, open_thread, recall
from pxcache_core.pipeline.blocks import drop_past, keep_past, unrecorded
from pxcache_core.pipeline.draft import Draft
from pxcache_core.pipeline.job import Job, Request, Workshop
from pxcache_core.pipeline.rewrite import CheckFailed, Rewrite, checked, records_of, repeat, rewrite, turn_of
from pxcache_core.pipeline.side import is_side_request
from pxcache_core.settings import Settings, Step
from pxcache_core.wire import Purpose

REFUSED = (400, 413, 422)  # the statuses with which a provider objects to what a request holds

_ATTEMPTS = 3
_REPAIR = frozenset({Step.REPAIR})
_EVERY_REQUEST = frozenset({Step.REPAIR, Step.BREAKPOINTS, Step.CONTEXT_EDITING})
_FORMS_LOST = "earlier forms could not be read, so all went as it came: the cache and any bound thinking are lost"


class Role(StrEnum):
    """What a request is to its conversation."""

    TURN = "turn"
    SIDE = "side"
    COUNT = "count"


@dataclass(eq=False)
class Exchange:
    """A request as it goes out, with all that is needed to account for its reply."""

    job: Job
    document: Document
    role: Role
    rewrite: Rewrite
    turn: Turn | None = None  # as the ledger has it
    body: bytes = b""
    warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        edited = self.rewrite.body
        self.body = self.job.request.body if edited is None else self.document.encode(edited)

    @property
    def changed(self) -> bool:
        return self.rewrite.body is not None


def prepare(shop: Workshop, request: Request, settings: Settings, *, trial: bool = False) -> Exchange:
    """A `trial` stores nothing. Raises Unreadable for a body that is no request in a known format."""
    job, document = _open(shop, request, settings)
    counts = job.route.purpose is Purpose.COUNT
    if request.signed or not job.thread.chain.tip:
        role = Role.COUNT if counts else Role.SIDE if _is_aside(job) else Role.TURN
        return Exchange(job, document, role, _untouched(job, "signed" if request.signed else "no conversation"))
    for _ in range(_ATTEMPTS):
        attempt = _recalled(job)
        aside = _is_aside(attempt)
        role = Role.COUNT if counts else Role.SIDE if aside else Role.TURN
        if aside or not job.thread.chain.keys:
            return Exchange(attempt, document, role, _observed(attempt))
        done = _decide(attempt, trial or counts)
        if trial or counts:
            return Exchange(attempt, document, role, done)
        if exchange := _stored(attempt, document, done):
            return exchange
    return _unstored(_recalled(job), document, "other requests kept changing the ledger")


def retract(exchange: Exchange, status: int) -> Exchange | None:
    """After a refusal, the same request without what pxcache newly did to it; None if it did nothing new."""
    job, dropped = exchange.job, _suspects(exchange, status)
    if not (dropped and exchange.turn):
        return None
    again = _recalled(job, forget_turn=True)
    done = _repeated(again, "refused by the provider", _EVERY_REQUEST - dropped)
    turn = turn_of(again, done.draft, retracted=dropped - exchange.turn.accepted or dropped)
    warning = f"the provider refused a request after new {', '.join(sorted(dropped))}; it was sent again without"
    replacement = Exchange(again, exchange.document, exchange.role, done, turn, warnings=[warning])
    if replacement.body == exchange.body:
        return None
    drop_past(job)
    scope, stored = job.thread.chain.scope(len(done.draft.fresh)), records_of(again, done.draft, turn)
    if not again.session.put(scope, stored):
        again.session.owe(scope, stored, replaces=True)
    return replacement


def _suspects(exchange: Exchange, status: int) -> frozenset[Step]:
    """The steps that a reply with this status may have been the answer to."""
    turn, job = exchange.turn, exchange.job
    if turn is None or turn.retracted or not exchange.changed or job.session.get(records.ANSWERED, job.thread.key):
        return frozenset()
    suspects = (turn.tried | exchange.rewrite.draft.steps) - (turn.accepted & _EVERY_REQUEST)
    # A subscription answers a system prompt that it does not expect with a bare 429.
    reshaped_head = turn.head == job.thread.key and not suspects.isdisjoint(
        {Step.IMAGE, Step.MOVE_ENVIRONMENT, Step.CONTEXT_PACK}
    )
    return suspects if status in REFUSED or (status == 429 and reshaped_head) else frozenset()


def _is_aside(job: Job) -> bool:
    """A request that only looks like one, but carries on a known conversation, is a turn of it."""
    declared = job.request.auxiliary or job.route.purpose is Purpose.COMPACT
    return declared or (is_side_request(job.prompt) and not _shares_head(job))


def _shares_head(job: Job) -> bool:
    return job.thread.parent is not None and job.thread.parent.head_digest == job.thread.head_digest


def _observed(job: Job) -> Rewrite:
    """A side request that shares the agent's prefix needs the same forms, to hit its cache and keep its thinking."""
    if job.prompt.tools or job.thread.resumed or job.route.purpose is Purpose.COMPACT or _shares_head(job):
        return _repeated(job, "side request", _REPAIR)
    return _untouched(job, "side request")


def _open(shop: Workshop, request: Request, settings: Settings) -> tuple[Job, Document]:
    route = wire.route(request.path)
    if route is None:
        raise Unreadable("the path is not that of an LLM call")
    document, prompt, chain = shop.stems.read(route, request.body)
    session = Session(shop.memory)
    model = shop.models.find(request.host, prompt.model)
    thread = open_thread(session, prompt, chain, model.binds_thinking)
    return Job(shop, session, request, route, prompt, thread, model, settings), document


def _recalled(job: Job, *, forget_turn: bool = False) -> Job:
    """A fresh job with what the ledger holds now, and without the steps that this conversation must avoid."""
    thread = recall(job.session, job.prompt, job.thread, forget_turn=forget_turn)
    avoided, turn = thread.avoided, thread.turn or thread.parent
    job = replace(job, thread=thread)
    job.expect_lookups()
    if turn and job.session.get(records.REFUSALS, turn.conversation):
        avoided |= {Step.IMAGE}
    job.settings = job.settings.without(avoided)
    return job


def _restricted(job: Job, keep: frozenset[Step] = frozenset()) -> Job:
    return replace(job, settings=job.settings.without(set(Step) - keep))


def _untouched(job: Job, reason: str) -> Rewrite:
    draft = Draft(Forms(dict.fromkeys(job.thread.chain.keys, records.Form(reason=reason))), no_epoch=reason)
    return Rewrite(draft, View(draft.forms.blocks), job.prompt.blocks)


def _decide(job: Job, trial: bool) -> Rewrite:
    if job.request.bypass or job.settings.is_passive:
        return repeat(_restricted(job), "switched off")
    if job.session.blind:
        return repeat(_restricted(job), "ledger fault")
    if job.prompt.pinned:
        return _repeated(job, "must match an earlier request", _EVERY_REQUEST)
    try:
        return rewrite(job, trial=trial)
    except CheckFailed as error:
        reason, warning = "check failed", f"the check failed ({error})"
    except Exception as error:  # whatever a step does, the request must still go out
        reason, warning = "step failed", f"a step raised {type(error).__name__}"
    done = _repeated(job, reason, _EVERY_REQUEST)
    done.warnings.append(f"{warning}, so new blocks went as they came")
    return done


def _repeated(job: Job, reason: str, keep: frozenset[Step]) -> Rewrite:
    """No new forms. Without the steps in `keep` the cache would be lost, so they go only if they are at fault."""
    for steps in (keep, keep & _REPAIR, keep - _REPAIR):
        with suppress(Exception):
            return checked(job, repeat(_restricted(job, steps), reason))
    return repeat(_restricted(job), reason)


def _stored(job: Job, document: Document, done: Rewrite) -> Exchange | None:
    """None if another request got there first, and its forms must be used."""
    session, draft = job.session, done.draft
    turn = job.thread.turn or turn_of(job, draft)
    exchange = Exchange(job, document, Role.TURN, done, turn, warnings=done.warnings)
    stored, scope = records_of(job, draft, turn), job.thread.chain.scope(len(draft.fresh))
    if job.settings.keep_originals and draft.originals:
        originals = [records.ORIGINALS.record(name.encode(), text) for name, text in draft.originals.items()]
        session.put(scope, {key: text for record in originals for key, text in record.items()})
    if not session.fault and (not stored or session.add(scope, stored)):
        keep_past(job, draft)
        return exchange
    return _unstored(job, document, session.fault) if session.fault else None


def _unstored(job: Job, document: Document, fault: str) -> Exchange:
    """No form goes out that could not be stored."""
    newest = job.prompt.blocks[-1].turn
    forgotten = any(job.prompt.blocks[index].turn < newest for index in unrecorded(job, Draft(job.thread.sent)))
    done = _repeated(job, "ledger fault", frozenset({Step.BREAKPOINTS}))
    warning = f"{fault.rstrip('.')}; new blocks go as they came"
    if job.session.blind and forgotten:  # nothing is kept of it, so the stored forms return with the ledger
        return Exchange(job, document, Role.TURN, done, warnings=[warning, _FORMS_LOST])
    turn = job.thread.turn or turn_of(job, done.draft)
    job.session.owe(job.thread.chain.scope(len(done.draft.fresh)), records_of(job, done.draft, turn))
    return Exchange(job, document, Role.TURN, done, turn, warnings=[warning])
