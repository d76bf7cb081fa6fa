"""One request's way from the forms that it inherits to a checked body."""

import logging
from itertools import compress, count
from operator import attrgetter, is_not

from msgspec import structs

from pxcache_core.conversation import check, decide, recalls
from pxcache_core.conversation.context import Resources
from pxcache_core.conversation.exchange import Exchange, Fallback
from pxcache_core.conversation.state import Changes, Conversation, IndexSlot
from pxcache_core.conversation.writing import Encoded, encode
from pxcache_core.prompt.blocks import Block
from pxcache_core.prompt.jsonio import Json
from pxcache_core.steps import REQUEST_STEPS, context_editing
from pxcache_core.steps.history import HistoryIndex
from pxcache_core.steps.renderer import ImageBudget, ImageOptions, Renderer
from pxcache_core.steps.settings import STEP_NAMES, Settings
from pxcache_core.steps.step import Context, Outgoing
from pxcache_core.steps.turn_meta import TurnMetaOptions
from pxcache_core.store.records import APPEND_CHANGES, BREAKPOINTS, LONG_LIFETIME, REPAIR, Form, updates_in
from pxcache_core.typeset.pages import draw, stand_ins

ONLY_REPAIR = frozenset({APPEND_CHANGES, REPAIR})  # the steps that keep the first-seen head
EVERY_REQUEST = ONLY_REPAIR | {step.name for step in REQUEST_STEPS}  # without these, the cache would be lost
SMALL_BYTES = 48 * 1024  # so much new text is handled within a few milliseconds

faults = logging.getLogger("pxcache.faults")

_MARKER_STEPS = frozenset({BREAKPOINTS, LONG_LIFETIME})
_EDITED = attrgetter("edited")


class CheckFailed(Exception):
    """The rewritten request has a fault that the client's does not."""


def with_new_forms(resources: Resources, inherited: Conversation, *, trial: bool) -> tuple[Conversation, Changes]:
    """Run the head steps and the block steps. A `trial` leaves the history index for the next request."""
    changes = Changes(decide.forgotten(inherited))
    conversation = inherited.with_changes(changes, inherited.forms) if changes.forms else inherited
    renderer = renderer_for(resources, conversation) if conversation.applied.capabilities.reads_pages else None
    context = structs.replace(conversation.context, renderer=renderer)
    decide.decide_head(conversation, changes, context, conversation.settings)

    slot = None
    if len(changes.forms) < len(conversation.match.unrecorded):
        changes.forms |= recalls.answers(inherited)
        index, start = _take_index(conversation, changes, trial=trial)
        is_trimmed = context.prompt.trimmed or context_editing.applies(conversation.forms, context)
        context = structs.replace(context, index=index, may_point=index.whole and not is_trimmed)
        decide.decide_blocks(conversation, changes, context, start)
        added = sum([len(block.text) for block in context.prompt.blocks[start:]])
        slot = IndexSlot(index, changes.head or conversation.forms.head, is_far_behind=added > SMALL_BYTES)
    if renderer:
        changes.originals |= renderer.originals
    conversation = conversation.with_changes(changes, inherited.forms)
    return structs.replace(conversation, index=slot, indexed=decide.lasting_blocks(conversation)), changes


def with_new_index(conversation: Conversation) -> Conversation:
    """Return the conversation with an index of all its blocks. An epoch needs that: it changes what can be named."""
    index = _new_index(conversation, Changes())
    decide.decide_blocks(conversation, Changes(), structs.replace(conversation.context, index=index), 0)
    return structs.replace(conversation, index=IndexSlot(index, conversation.forms.head, is_far_behind=True))


def renderer_for(resources: Resources, conversation: Conversation) -> Renderer | None:
    """Return a renderer with the room that the request has left for images; None where no new pages may be drawn."""
    context = conversation.context
    vision = context.model.vision
    options = conversation.settings[ImageOptions]
    if vision is None or not context.takes_pages or not conversation.settings.draws_pages:
        return None
    if not (vision.reading_published or options.image_all_models):
        return None
    try:
        style = options.style(vision)
    except ValueError:  # the user's columns do not fit on this model's pages
        return None
    resumed = conversation.match.resumed
    held_images = (resumed.images, resumed.image_bytes) if resumed else (0, 0)
    room = ImageBudget.beside([image for block in conversation.limited for image in block.images], vision, held_images)
    return Renderer(
        vision,
        style,
        options,
        context.estimator,
        context.pricing,
        room,
        resources.pages,
        paint=stand_ins if context.is_simulated else draw,
        tenant=conversation.reading.request.tenant,
        has_shell=context.has_shell,
    )


def _take_index(conversation: Conversation, changes: Changes, *, trial: bool) -> tuple[HistoryIndex, int]:
    """Return the index that the last request left and the first block that it lacks, or a new index and zero."""
    slot = conversation.index
    # If a twin of this request was stored after the forms were read, its index is ahead of them.
    is_ahead = conversation.indexed > conversation.match.unrecorded[0]
    if slot and not is_ahead and slot.head == (changes.head or conversation.forms.head):
        index = slot.take(leaves_copy=trial)
        if index and index.tags == conversation.settings[TurnMetaOptions].turn_meta_tags:
            return index, conversation.indexed
    return _new_index(conversation, changes), 0


def _new_index(conversation: Conversation, changes: Changes) -> HistoryIndex:
    resumed = conversation.match.resumed
    index = HistoryIndex(conversation.settings[TurnMetaOptions].turn_meta_tags, whole=resumed is None or resumed.whole)
    head = changes.head or conversation.forms.head
    if head:
        index.add_head(head)
    return index


def switched_off(inherited: Conversation) -> Exchange:
    """Make no new forms, but answer recalls and restore reads, since what was hidden before stays hidden."""
    bypass = inherited.reading.request.bypass
    keep = frozenset() if bypass and not inherited.context.has_bound_thinking else ONLY_REPAIR
    try:
        answers = recalls.answers(inherited) | recalls.restored_reads(inherited)
        if answers:
            return checked(_repeat(inherited, "switched off", keep, adds_note=not bypass, answers=answers), inherited)
    except Exception:
        faults.debug("a recall failed", exc_info=True)
    return _repeat(inherited, "switched off", keep, adds_note=not bypass)


def falling_back(inherited: Conversation, fallback: Fallback, keep: frozenset[str] = EVERY_REQUEST) -> Exchange:
    """Make no new forms after a fault. If the ledger is at fault, a note on the system prompt waits for it too."""
    exchange = without_new_forms(inherited, fallback.value, keep, adds_note=fallback is not Fallback.LEDGER)
    exchange.fallback = fallback
    return exchange


def without_new_forms(
    inherited: Conversation, reason: str, keep: frozenset[str], *, adds_note: bool = True
) -> Exchange:
    """Send old blocks as they went before and new ones as they came, with no steps but those in `keep`.

    Without those the cache would be lost, so they are left out only if they fail themselves.
    """
    if inherited.reading.request.bypass:
        keep &= ONLY_REPAIR
        adds_note = False
    for steps in (keep, keep & ONLY_REPAIR, keep - ONLY_REPAIR):
        try:
            return checked(_repeat(inherited, reason, steps, adds_note=adds_note), inherited)
        except Exception:
            faults.debug("a step that runs on every request failed", exc_info=True)
    return _repeat(inherited, reason, frozenset(), adds_note=adds_note)


def _repeat(
    inherited: Conversation,
    reason: str,
    keep: frozenset[str],
    *,
    adds_note: bool,
    answers: dict[int, Form] | None = None,
) -> Exchange:
    """Return the request with only the steps in `keep`. `answers` are the forms of its recalls."""
    settings = inherited.settings.without(STEP_NAMES - keep)
    changes = Changes(dict.fromkeys(inherited.match.unrecorded, Form(reason=reason)), no_epoch=reason)
    changes.forms |= decide.forgotten(inherited)
    if answers:
        changes.forms |= answers
        changes.steps.update(*[form.steps for form in answers.values()])
    context = structs.replace(inherited.context, settings=settings)
    decide.decide_head(inherited, changes, context, settings, adds_note=adds_note)
    conversation = structs.replace(inherited.with_changes(changes, inherited.forms), index=None)
    return _finish(conversation, changes, context, settings)


def finish(conversation: Conversation, changes: Changes) -> Exchange:
    """Run the request steps, and write the body if anything differs from the client's."""
    return _finish(conversation, changes, conversation.context, conversation.settings)


def _finish(conversation: Conversation, changes: Changes, context: Context, settings: Settings) -> Exchange:
    outgoing = _with_fields_of_updates(Outgoing(conversation.sent, conversation.forms), conversation)
    for step, options in settings.request_steps:
        before = outgoing
        outgoing = step.run(before, options, context)
        if outgoing is not before:
            changes.steps.add(step.name)

    prompt = context.prompt
    wire = context.capabilities.wire
    messages = conversation.messages.before(conversation.shared)
    has_other_head = len(conversation.sent_head) != len(conversation.client_head)
    if conversation.applied.thinking_from or has_other_head or any(map(_EDITED, outgoing.blocks)):
        messages = wire.write_messages(prompt, outgoing.blocks, messages)
        value = wire.write(prompt, outgoing.blocks, messages) | outgoing.fields
    elif outgoing.fields:
        value = prompt.body | outgoing.fields
    else:
        return Exchange(structs.replace(conversation, messages=messages, encoded=Encoded()), changes, outgoing, None)
    encoded = Encoded() if context.is_simulated else encode(conversation.reading, value, conversation.encoded)
    return Exchange(structs.replace(conversation, messages=messages, encoded=encoded), changes, outgoing, value)


def _with_fields_of_updates(outgoing: Outgoing, conversation: Conversation) -> Outgoing:
    """Add the first-seen effort and the betas that the conversation's updates need.

    A delta gets them too, although the provider holds its updates: a thread keeps both from its first request.
    """
    updates = updates_in(outgoing.forms.notes)
    if not updates:
        return outgoing
    prompt = conversation.context.prompt
    wire = conversation.context.capabilities.wire
    fields: Json = {}
    first_effort = next((update.earlier_effort for update in updates if update.effort), "")
    if first_effort and prompt.effort not in ("", first_effort):
        fields[wire.effort_holder] = prompt.body[wire.effort_holder] | {"effort": first_effort}
    asked = conversation.reading.request.betas
    betas: list[str] = []
    for kind, choices in reversed(wire.update_betas.items()):  # a later kind's beta may cover an earlier kind
        if any(kind in update.kinds for update in updates) and not any(one in asked or one in betas for one in choices):
            betas.append(choices[0])
    if betas and str(prompt.body.get("anthropic_version")).startswith("bedrock"):  # it reads no header for them
        listed = prompt.body.get("anthropic_beta") or []
        fields["anthropic_beta"] = [*listed, *(beta for beta in betas if beta not in listed)]
        betas = []
    return structs.replace(outgoing, fields=fields, beta=",".join(betas))


def _limited_blocks(exchange: Exchange) -> list[Block]:
    """Return the outgoing blocks that have markers or images, with those that the request steps have just marked."""
    sent = exchange.conversation.sent
    limited = exchange.conversation.limited
    if exchange.blocks is sent:
        return limited
    if len(exchange.blocks) != len(sent):
        return exchange.blocks
    places = list(compress(count(), map(is_not, exchange.blocks, sent)))
    replaced = {id(sent[place]) for place in places}
    blocks = [block for block in limited if id(block) not in replaced] + [exchange.blocks[place] for place in places]
    return sorted(blocks, key=attrgetter("index"))


def checked(exchange: Exchange, inherited: Conversation) -> Exchange:
    """Return the exchange, or raise CheckFailed. Turns that go out as they did last time are not checked again."""
    if not exchange.changed:
        return exchange
    conversation = exchange.conversation
    prompt = exchange.prompt
    model = exchange.model
    parent = exchange.match.parent

    recent = conversation.messages.newly_written(exchange.blocks)
    routine_steps = _MARKER_STEPS & parent.turn.accepted if parent else frozenset()
    if exchange.changes.steps - routine_steps:  # the body is read back, so that a fault in writing it is caught too
        written = exchange.route.read(exchange.wire.write(prompt, recent))
    else:
        written = structs.replace(prompt, blocks=recent)
    limited = _limited_blocks(exchange)
    found = check.problems(written, model) | check.limits_passed(limited, prompt.marker, model)
    if found:  # only what this request's new forms brought about counts
        first = next((block.index for block in recent if not block.static), 0)
        own = [block for block in prompt.blocks if block.static or block.index >= first]
        found -= check.problems(prompt, model) | check.problems(structs.replace(prompt, blocks=own), model)
        found -= set(check.image_problems(inherited.limited, model))

    found.update(check.emptied(recent, prompt.blocks))
    found.update(check.additions_beside_results(recent))
    if exchange.match.resumed is None:
        found.update(
            check.pointer_problems(exchange.blocks, exchange.match.chain, exchange.applied, conversation.shared)
        )
    if found:
        raise CheckFailed("; ".join(sorted(found)))
    return exchange
