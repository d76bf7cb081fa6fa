"""From a parsed request to the bytes that go out, falling back whenever anything is in doubt."""

import logging
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from pxcache_core.agents.side import is_side_request
from pxcache_core.formats import ANTHROPIC, RESPONSES, Purpose
from pxcache_core.pipeline import blame, recalls
from pxcache_core.pipeline.adoption import adopt
from pxcache_core.pipeline.checkpoint import Changes
from pxcache_core.pipeline.commit import records_of, turn_of
from pxcache_core.pipeline.decide import unrecorded
from pxcache_core.pipeline.exchange import Exchange, Role
from pxcache_core.pipeline.handover import awaited_reply
from pxcache_core.pipeline.parsing import Parsed
from pxcache_core.pipeline.resume import Resumed, SharedCaches, context_of, resume, untouched
from pxcache_core.pipeline.rewrite import CheckFailed, Fallback, Rewrite, checked, repeat, rewrite
from pxcache_core.pipeline.settings import GeneralOptions, Settings
from pxcache_core.steps import HEAD_STEPS, REQUEST_STEPS, breakpoints, repair
from pxcache_core.steps.context_pack import PackOptions
from pxcache_core.steps.step import Outgoing
from pxcache_core.store import records
from pxcache_core.store.aliases import expect_aliases, realigned
from pxcache_core.store.chain import Chain, digest
from pxcache_core.store.lineage import Lineage, link_delta
from pxcache_core.store.records import Form, Forms, Head
from pxcache_core.store.session import Session

REFUSED = (400, 413, 422)  # the statuses with which a provider objects to what a request holds

_ATTEMPTS = 3
_FORMATS_WITH_DELTAS = (ANTHROPIC, RESPONSES)
_REPAIR = frozenset({repair.STEP.name})
_EVERY_REQUEST = _REPAIR | {step.name for step in REQUEST_STEPS}
_SAME_IN_EVERY_REQUEST = _EVERY_REQUEST - _REPAIR - {breakpoints.STEP.name}
_RESHAPING_HEAD = {step.name for step in HEAD_STEPS} - _REPAIR
_FORMS_LOST = "earlier forms could not be read, so all went as it came: the cache and any bound thinking are lost"
_faults = logging.getLogger("pxcache.faults")


def prepare(caches: SharedCaches, parsed: Parsed, settings: Settings, *, trial: bool = False) -> Exchange:
    """Return what goes out for a request. A `trial` stores nothing."""
    request, counts = parsed.request, parsed.route.purpose is Purpose.COUNT
    session = Session(caches.ledger, request.tenant)
    asked = own_lineage(caches, session, parsed)
    if request.signed or not asked.chain.tip:
        return _unrecorded(caches, session, parsed, replace(asked, key=asked.chain.tip), settings)
    if parsed.route.wire in _FORMATS_WITH_DELTAS:
        expect_aliases(session, parsed.prompt.blocks, asked.chain, parsed.reused)
    for attempt in range(_ATTEMPTS):
        parent = resume(caches, session, parsed, asked, settings)
        if not attempt and (respelled := _with_keys_of_deltas(session, parsed)):
            parsed = respelled
            asked = own_lineage(caches, session, parsed)
            parent = resume(caches, session, parsed, asked, settings)
        if not attempt and ((not trial and adopt(caches, session, parent)) or awaited_reply(session, parent)):
            session = Session(caches.ledger, request.tenant)
            parent = resume(caches, session, parsed, asked := own_lineage(caches, session, parsed), settings)
        if request.bypass and _may_drop_stored_forms(parent):
            parent = resume(caches, session, parsed, replace(asked, is_off=True), settings)
        aside = is_aside(parsed, parent.checkpoint.lineage)
        if aside or not asked.chain.keys:
            return Exchange(parent, _observed(parent), Role.COUNT if counts else Role.SIDE if aside else Role.TURN)
        if run := _other_run(session, parent):
            parent = resume(caches, session, parsed, replace(asked, run=run), settings)
        if not (trial or counts):
            recalls.require_history(parent)
        done = decided(caches, session, parent, trial or counts)
        if trial or counts:
            return Exchange(parent, done, Role.COUNT if counts else Role.TURN, fault=session.fault)
        if exchange := _stored(caches, session, parent, done):
            return exchange
        caches.checkpoints.take(request.tenant, parsed.source)  # another request got there first
        session = Session(caches.ledger, request.tenant)
    return _unstored(
        session, resume(caches, session, parsed, asked, settings), "other requests kept changing the ledger"
    )


def retract(caches: SharedCaches, exchange: Exchange, status: int) -> Exchange | None:
    """After a refusal, return the same request without all that is new in it; None if pxcache did nothing new.

    Old blocks, the head and earlier notes go as they went before, since bound thinking may rest on them.
    """
    session, parsed = Session(caches.ledger, exchange.request.tenant), exchange.checkpoint.parsed
    suspects = _suspects(session, exchange, status)
    if not suspects:
        return None
    old = exchange.match
    asked = Lineage(old.chain, old.resumed, old.tools, old.system, old.binds, old.credential, old.run, old.is_off)
    parent = resume(caches, session, parsed, asked, exchange.settings, undo=exchange.turn is not None)
    kept = (exchange.changes.steps & _EVERY_REQUEST) - suspects
    done = _repeated(parent, Fallback.REFUSED.value, frozenset(kept) | _REPAIR, adds_note=False)
    done.warnings.append(
        f"the provider refused a request after new {', '.join(sorted(suspects))}; it was sent again without"
    )
    turn = None
    if exchange.turn:
        turn = turn_of(session, done, parent.group, retracted=blame.blamed(suspects, exchange.turn.accepted))
    replacement = Exchange(parent, done, exchange.role, turn)
    if replacement.body == exchange.body:
        return None
    if turn:
        caches.checkpoints.take(exchange.request.tenant, old.key)
        if not session.put(*(stored := records_of(session, done, turn))):
            session.owe(*stored, replaces=True)
    return replacement


def _suspects(session: Session, exchange: Exchange, status: int) -> frozenset[str]:
    """Return the steps that a reply with this status may have been the answer to."""
    lineage = exchange.match
    turn = exchange.turn
    if not exchange.changed or (turn and turn.retracted):
        return frozenset()
    if (turn or lineage.turn) and session.get(records.ANSWERED, lineage.key):
        return frozenset()
    suspects = frozenset(exchange.changes.steps)
    if turn:
        suspects = (suspects | turn.tried) - (turn.accepted & _SAME_IN_EVERY_REQUEST)
    suspects -= _REPAIR  # keeping the head as it went before is nothing new
    if _has_new_note(session, exchange):
        suspects |= _REPAIR
    # A subscription answers a system prompt that it does not expect with a bare 429.
    reshaped_head = turn is not None and turn.head == lineage.key and not suspects.isdisjoint(_RESHAPING_HEAD)
    return suspects if status in REFUSED or (status == 429 and reshaped_head) else frozenset()


def _has_new_note(session: Session, exchange: Exchange) -> bool:
    """Return whether the request holds a note that no answered request held."""
    if exchange.turn is None:
        return exchange.changes.note is not None
    base = session.get(records.TURNS, exchange.turn.base)
    return exchange.turn.note not in (b"", base.note if base else b"")


def own_lineage(caches: SharedCaches, session: Session, parsed: Parsed) -> Lineage:
    """Return what the request itself says of its lineage."""
    request, prompt = parsed.request, parsed.prompt
    chain, resumed = (
        (parsed.chain, None) if parsed.chain else link_delta(session, prompt, request.host, request.credential)
    )
    tools, system = (tuple(block.text for block in blocks) for blocks in (prompt.tools, prompt.system))
    binds = caches.models.find(request.host, prompt.model).binds_thinking
    return Lineage(chain, resumed, tools, system, binds, request.credential)


def _with_keys_of_deltas(session: Session, parsed: Parsed) -> Parsed | None:
    """Return a full request with the keys that its blocks had in deltas; None if those are its own."""
    if parsed.chain is None or parsed.route.wire not in _FORMATS_WITH_DELTAS:
        return None
    keys = realigned(session, parsed.prompt.blocks, parsed.chain, parsed.reused)
    if keys is None:
        return None
    prefix = parsed.prefix
    if prefix:  # the next request builds on its keys
        prefix = structs.replace(prefix, chain=Chain().extended(prefix.blocks, keys))
    return structs.replace(parsed, chain=Chain().extended(parsed.prompt.blocks, keys), prefix=prefix)


def _may_drop_stored_forms(parent: Resumed) -> bool:
    """Return whether stored forms change the request, and the provider would accept it without them."""
    checkpoint = parent.checkpoint
    frozen = parent.context.frozen
    first_changed = next((block.index for block in checkpoint.sent if block.edited), None)
    if first_changed is None or parent.context.prompt.pinned:
        return False
    return not frozen or (first_changed >= frozen and not checkpoint.applied.thinking_from)


def _other_run(session: Session, parent: Resumed) -> bytes:
    """Return what tells an opening from the stored one with its words, unless it is a retry of that one."""
    checkpoint, lineage = parent.checkpoint, parent.checkpoint.lineage
    if lineage.turn is None or lineage.turn.retracted or lineage.resumed or lineage.is_off:
        return b""
    if checkpoint.parsed.prompt.blocks[-1].turn:
        return b""
    settings, pack = parent.settings.without(_RESHAPING_HEAD if checkpoint.parsed.request.bypass else ()), ""
    with suppress(Exception):  # the step meets the fault again, and reports it
        pack = make() if (make := settings[PackOptions].context_pack) else ""
    if pack == (checkpoint.forms.head or Head()).pack and not session.get(records.CONTINUED, lineage.key):
        return b""
    return digest(pack, bytes(map(settings.is_on, HEAD_STEPS)))


def is_aside(parsed: Parsed, lineage: Lineage) -> bool:
    """Return whether this is a side request. One that only looks so, but carries on a conversation, is a turn of it."""
    declared = parsed.request.auxiliary or parsed.route.purpose is Purpose.COMPACT
    looks_so = is_side_request(parsed.prompt, has_parent=lineage.parent is not None)
    return declared or (looks_so and not _shares_head(lineage))


def _shares_head(lineage: Lineage) -> bool:
    return lineage.parent is not None and lineage.parent.turn.head_digest == lineage.head_digest


def _observed(parent: Resumed) -> Rewrite:
    """Return a side request. One with the agent's prefix gets its forms, to hit its cache and keep its thinking."""
    parsed, lineage = parent.checkpoint.parsed, parent.checkpoint.lineage
    if parsed.prompt.tools or lineage.resumed or parsed.route.purpose is Purpose.COMPACT or _shares_head(lineage):
        return _repeated(parent, "side request", _REPAIR)
    forms = Forms(dict.fromkeys(lineage.chain.keys, Form(reason="side request")))
    checkpoint = untouched(parsed, lineage, parent.context, forms)
    return Rewrite(checkpoint, Changes(no_epoch="side request"), Outgoing(checkpoint.sent, forms))


def _unrecorded(
    caches: SharedCaches, session: Session, parsed: Parsed, lineage: Lineage, settings: Settings
) -> Exchange:
    """Return a request that is only watched: it is signed, or holds no conversation."""
    reason = "signed" if parsed.request.signed else "no conversation"
    forms = Forms(dict.fromkeys(lineage.chain.keys, Form(reason=reason)))
    context = context_of(caches, session, parsed, lineage, settings, {})
    checkpoint = untouched(parsed, lineage, context, forms)
    role = (
        Role.COUNT if parsed.route.purpose is Purpose.COUNT else Role.SIDE if is_aside(parsed, lineage) else Role.TURN
    )
    if role is Role.TURN and parsed.prefix:
        earlier = caches.checkpoints.take(parsed.request.tenant, parsed.source)
        checkpoint = structs.replace(checkpoint, totals=(earlier or checkpoint).totals)
        caches.checkpoints.publish(checkpoint)
    done = Rewrite(checkpoint, Changes(no_epoch=reason), Outgoing(checkpoint.sent, forms))
    return Exchange(Resumed(checkpoint, None, context, settings, None), done, role)


def decided(caches: SharedCaches, session: Session, parent: Resumed, trial: bool) -> Rewrite:
    request = parent.checkpoint.parsed.request
    if request.bypass or request.has_faulted or parent.settings.is_passive:
        return _switched_off(parent)
    if session.blind:
        return _without_ledger(parent, _REPAIR)
    if parent.context.prompt.pinned:
        return _repeated(parent, "must match an earlier request", _EVERY_REQUEST)
    try:
        return rewrite(caches, parent, trial=trial)
    except CheckFailed as error:
        fallback, warning = Fallback.CHECK, f"the check failed ({error})"
    except Exception as error:  # whatever a step does, the request must still go out
        _faults.debug("a step failed", exc_info=True)
        fallback, warning = Fallback.STEP, f"a step raised {type(error).__name__}"
    done = replace(_repeated(parent, fallback.value, _EVERY_REQUEST), fallback=fallback)
    done.warnings.append(f"{warning}, so new blocks went as they came")
    return done


def _without_ledger(parent: Resumed, keep: frozenset[str]) -> Rewrite:
    """Send nothing that would have to be stored. The head stays, and the note on its changes waits for the ledger."""
    return replace(_repeated(parent, Fallback.LEDGER.value, keep, adds_note=False), fallback=Fallback.LEDGER)


def _switched_off(parent: Resumed) -> Rewrite:
    """Make no new forms, but answer recalls, since the notes that were sent before still promise that."""
    bypass = parent.checkpoint.parsed.request.bypass
    keep = frozenset() if bypass and not parent.context.has_bound_thinking else _REPAIR
    try:
        if answers := recalls.answers(parent):
            return checked(parent, repeat(parent, "switched off", keep, adds_note=not bypass, answers=answers))
    except Exception:
        _faults.debug("a recall failed", exc_info=True)
    return repeat(parent, "switched off", keep, adds_note=not bypass)


def _repeated(parent: Resumed, reason: str, keep: frozenset[str], *, adds_note: bool = True) -> Rewrite:
    """Make no new forms. Without the steps in `keep` the cache would be lost, so they go only if they are at fault."""
    if parent.checkpoint.parsed.request.bypass:
        keep &= _REPAIR
        adds_note = False
    for steps in (keep, keep & _REPAIR, keep - _REPAIR):
        try:
            return checked(parent, repeat(parent, reason, steps, adds_note=adds_note))
        except Exception:
            _faults.debug("a step that runs on every request failed", exc_info=True)
    return repeat(parent, reason, adds_note=adds_note)


def _stored(caches: SharedCaches, session: Session, parent: Resumed, done: Rewrite) -> Exchange | None:
    """Store the request and publish its checkpoint. Return None if another request's forms must be used."""
    turn = done.checkpoint.lineage.turn or turn_of(session, done, parent.group)
    exchange = Exchange(parent, done, Role.TURN, turn)  # ahead of storing, since encoding may fail
    scope, stored = records_of(session, done, turn)
    if parent.settings[GeneralOptions].keep_originals and (originals := done.changes.originals):
        session.put(scope, records.ORIGINALS.records({name.encode(): text for name, text in originals.items()}))
    if session.fault or (stored and not session.add(scope, stored)):
        return _unstored(session, parent, session.fault) if session.fault else None
    if stored or parent.earlier is None:  # a retry leaves the checkpoint of its first try, which has the index
        if parent.earlier:
            caches.checkpoints.take(exchange.request.tenant, parent.earlier.lineage.key)
        caches.checkpoints.publish(structs.replace(done.checkpoint, turn=turn))
    return exchange


def _unstored(session: Session, parent: Resumed, fault: str) -> Exchange:
    """Send new blocks as they came, since no form goes out that could not be stored."""
    blocks, lineage = parent.context.prompt.blocks, parent.checkpoint.lineage
    done = _without_ledger(parent, _EVERY_REQUEST)
    done.warnings.append(f"{fault.rstrip('.')}; new blocks go as they came")
    is_orphan = bool(blocks[-1].turn) and not (lineage.turn or lineage.parent)  # so its head and epochs are unknown
    if session.blind and (is_orphan or any(blocks[at].turn < blocks[-1].turn for at in unrecorded(parent.checkpoint))):
        done.warnings.append(_FORMS_LOST)  # nothing is kept of it, so the stored forms return with the ledger
        return Exchange(parent, done, Role.TURN)
    turn = lineage.turn or turn_of(session, done, parent.group)
    session.owe(*records_of(session, done, turn))
    return Exchange(parent, done, Role.TURN, turn)
