"""Decides whether a request begins an epoch and from where, and has the epoch steps build it.

A review reads the whole conversation and mostly finds that no epoch pays yet. So it is made ahead of time, after a
reply, and its answer is stored as a forecast for the request after next. That request then only reads the forecast and
the clock. It makes a review of its own only if the forecast expects an epoch, or the cache has gone cold.
"""

import math
from copy import copy

from msgspec import structs

from pxcache_core.conversation.context import Resources, bound_thinking, recalibrate
from pxcache_core.conversation.held import joined
from pxcache_core.conversation.recalls import HistoryNeeded
from pxcache_core.conversation.rewrite import renderer_for, with_new_index
from pxcache_core.conversation.state import Changes, Conversation
from pxcache_core.costs.cache import CACHE_STATES, LOOKBACK, TOLERATED_LOSS, CacheState, Shape, free_slots
from pxcache_core.costs.measured import MeasuredLayers
from pxcache_core.costs.planner import Planner, Saving, is_nearly_full
from pxcache_core.costs.tokens import Guess, guess_tokens
from pxcache_core.formats import GEMINI
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.layers import layers_of, static_length
from pxcache_core.steps import breakpoints, drop_thinking, sheets
from pxcache_core.steps.review import EpochCandidates, EpochOptions, Overlay, Proposal, Review
from pxcache_core.steps.settings import GeneralOptions
from pxcache_core.steps.step import Context
from pxcache_core.store import records
from pxcache_core.store.records import MASK, Epoch, Forecast, Forms
from pxcache_core.store.view import LedgerView

_TOO_SHORT = "the conversation is too short"
_BOUND = "bound thinking follows"
_TURNS_PER_SKIP = 8
_USUAL_INTERVAL = 4  # between reviews, in turns
_MOST_REVIEWS = 64  # each time that the conversation doubles, so that their cost for each turn stays bounded
_AHEAD = 2  # turns. The last reply may not be accounted for when a request comes, but the one before it is
_FORESEEN_GROWTH = 1.25
_MOST_HIDDEN = 0.5  # of the context window. Codex, which compacts at 258,000 tokens, cannot recover from beyond it
_LARGEST_RESEND = 28 * 2**20  # bytes of blocks; the proxy would pass a much larger body on unread, without its forms
_RISKED_AT_TYPED_TURN = 0.045  # of what the conversation would have cost without pxcache, should it end at once


def obstacle(view: LedgerView, conversation: Conversation, changes: Changes) -> str | None:
    """Return why this request begins no epoch, if that can be said without a review."""
    reason = _ruled_out(conversation) or _out_of_place(view, conversation, changes)
    if reason:
        return reason
    context = conversation.context
    most_tokens = guess_tokens(conversation.size, Guess.AT_MOST)
    may_be_full = is_nearly_full(most_tokens, context.model.window) and _fills_window(conversation)
    is_rare_chance = may_be_full or _may_drop_thinking(conversation) or _is_resend(conversation)
    may_wait = not is_rare_chance and _is_warm(conversation, changes)
    if may_wait and not _is_due(context.prompt.blocks[-1].turn):
        return "the cache is warm, and shortening is weighed only every few turns"
    if not may_be_full and most_tokens < conversation.settings[EpochOptions].epoch_min_tokens:
        return _TOO_SHORT
    if may_wait and conversation.match.parent:
        forecast = view.get(records.FORECASTS, conversation.match.parent.turn.base)
        is_alike = forecast is not None and forecast.settings == conversation.settings.fingerprint
        if forecast and is_alike and conversation.size <= forecast.largest_size and _keeps_prefix(conversation):
            return forecast.reason
    return None


def _is_resend(conversation: Conversation) -> bool:
    """Return whether this is a whole request from a client that last sent a delta. It may have been asked for it."""
    match = conversation.match
    return match.resumed is None and match.parent is not None and match.parent.turn.is_delta


def _keeps_prefix(conversation: Conversation) -> bool:
    """Return whether the request can read all that its parent wrote, as a forecast assumes.

    One that cannot, because the client has edited its history, misses anyway. That is the cheapest time for an epoch.
    """
    cache = conversation.cache
    if conversation.match.resumed or cache is None or not cache.entries:
        return True
    shape = _shape(conversation, counts_newest=False)
    return bool(shape.layers.hashes.find([next(reversed(cache.entries))]))


def _fills_window(conversation: Conversation) -> bool:
    """Return whether a large request really comes close to its model's context window."""
    last_reply = conversation.held[-1].reply if conversation.held else None
    if last_reply and last_reply.usage.size:
        added = guess_tokens(len(conversation.reading.request.body), Guess.AT_MOST)
        tokens = last_reply.usage.size + (last_reply.usage.output or 0) + added
    else:
        tokens = _shape(joined(conversation), counts_newest=False).tokens
    return is_nearly_full(tokens, conversation.context.model.window)


def _ruled_out(conversation: Conversation) -> str | None:
    """Return why no request of the conversation, as it is sent now, can lead to an epoch."""
    if all(step is sheets.EPOCH_STEP for step, _ in conversation.settings.epoch_steps):
        return "switched off"
    if conversation.context.model.price is None:
        return "unknown model"
    if conversation.match.resumed:
        reading = conversation.reading
        has_all_turns = conversation.is_whole and all(request.reply for request in conversation.held[-1:])
        if not (reading.request.resends_for_epoch and has_all_turns and reading.prompt.blocks):
            return "the provider holds the history"
        if conversation.size > _LARGEST_RESEND:
            return "the history is too large to be sent again"
        if conversation.context.has_bound_thinking and not _may_drop_thinking(conversation):
            return _BOUND
    return None


def _may_drop_thinking(conversation: Conversation) -> bool:
    """Return whether an epoch would drop bound thinking. For a delta, this is as far as it shows by itself."""
    context = conversation.context
    if not (conversation.match.resumed and context.has_bound_thinking):
        return context.may_drop_thinking
    is_typed = not any(block.kind is Kind.RESULT for block in context.prompt.blocks)
    return is_typed and conversation.settings.is_on(drop_thinking.STEP)


def _as_resent(conversation: Conversation) -> Conversation:
    """Return the conversation as its client would send it whole, with what its thinking then allows."""
    whole = joined(conversation)
    if whole is conversation:
        return conversation
    context = whole.context
    frozen, may_drop = bound_thinking(context.prompt, context.capabilities.wire, whole.match, whole.settings)
    return structs.replace(whole, context=structs.replace(context, frozen=frozen, may_drop_thinking=may_drop))


def replaces_lost_delta(view: LedgerView, conversation: Conversation) -> bool:
    """Return whether the request is the whole of one that was first sent as a delta, and was never answered.

    The provider had lost the history, so nothing rests on that first try, and the resend counts as a new turn.
    """
    match = conversation.match
    if match.resumed or match.sibling or match.turn is None or not match.turn.is_delta or match.turn.retracted:
        return False
    return not (view.get(records.ANSWERED, match.chain.tip) or view.get(records.RIVALS, match.chain.tip))


def _out_of_place(view: LedgerView, conversation: Conversation, changes: Changes) -> str | None:
    """Return why no epoch may begin at this request, whatever it would save."""
    match = conversation.match
    context = conversation.context
    blocks = context.prompt.blocks
    is_new = not match.sibling and next(reversed(match.chain.keys)) in changes.forms
    if not (is_new or replaces_lost_delta(view, conversation)):
        return "not a new turn"
    if match.branches_off:  # were that the client's habit, no epoch would outlast its request
        return "the client changed the end of an earlier request"
    if context.frozen and not context.may_drop_thinking and blocks[context.frozen - 1].turn >= blocks[-1].turn - 1:
        return _BOUND
    return None


def _is_due(turn: int) -> bool:
    """Return whether a warm conversation is reviewed at this turn. The longer it is, the more seldom."""
    interval = min(1 + turn // _TURNS_PER_SKIP, _USUAL_INTERVAL)
    while turn >= 2 * _MOST_REVIEWS * interval:
        interval *= 2
    return turn % interval == 0


def _is_warm(conversation: Conversation, changes: Changes) -> bool:
    """Return whether the cache is known to be warm. False with signatures, which Gemini CLI drops on a resume."""
    cache = conversation.cache
    context = conversation.context
    if changes.head or cache is None:
        return False
    if context.capabilities.wire is GEMINI and any(block.signature for block in reversed(context.prompt.blocks)):
        return False
    return cache.holds_for(context.model.name) and conversation.reading.request.at <= cache.expires


def with_accounts(view: LedgerView, conversation: Conversation) -> Conversation:
    """Return the conversation with the state of the cache that the accounts give, in place of a guess."""
    parent = conversation.match.parent
    if parent is None or not (conversation.is_cache_guessed or conversation.cache is None):
        return conversation
    view.reread(CACHE_STATES, parent.key)
    view.reread(records.FORECASTS, parent.turn.base)
    view.expect(records.FORECASTS, parent.turn.base)
    view.expect(CACHE_STATES, parent.key)
    recalibrate(view, conversation.context)
    return structs.replace(conversation, cache=view.get(CACHE_STATES, parent.key), is_cache_guessed=False)


def forecast(resources: Resources, view: LedgerView, conversation: Conversation) -> None:
    """Review an answered request as if it were two turns later, and stage the answer unless an epoch might then pay.

    The turns that are yet to come only add to what an epoch must write again, so this errs towards an epoch.
    """
    blocks = conversation.reading.prompt.blocks
    context = conversation.context
    is_bound_delta = conversation.match.resumed and context.has_bound_thinking  # which is reviewed at each typed turn
    if is_bound_delta or _ruled_out(conversation) or not _is_due(blocks[-1].turn + _AHEAD):
        return
    if context.frozen and blocks[context.frozen - 1].turn == blocks[-1].turn:  # the next turns will hold thinking too
        return
    least = conversation.settings[EpochOptions].epoch_min_tokens
    cache = view.get(CACHE_STATES, conversation.match.key)
    if cache is None or guess_tokens(conversation.size, Guess.AT_MOST) * _FORESEEN_GROWTH < least:
        return
    whole = structs.replace(joined(conversation), cache=cache)
    shape = _shape(whole, counts_newest=True)
    room = _least_tokens(whole, shape) - shape.tokens
    fingerprint = conversation.settings.fingerprint
    if room > 0:
        answer = Forecast(_TOO_SHORT, conversation.size + room * Guess.AT_MOST.value, fingerprint)
    else:
        proposals = _proposals(_some_turns_later(resources, whole), shape)
        reason = _why_none_pays(proposals, _planner(whole, shape), whole.forms)
        if reason is None:
            return
        answer = Forecast(reason, round(conversation.size * _FORESEEN_GROWTH), fingerprint)
    view.stage(conversation.match.own_scope, records.FORECASTS.record(conversation.match.key, answer))


def _some_turns_later(resources: Resources, conversation: Conversation) -> Conversation:
    """Return the conversation with an empty block at its end, by which all others count as older."""
    prompt = conversation.context.prompt
    later = Block(Kind.OPAQUE, "assistant", "", index=len(prompt.blocks), turn=prompt.blocks[-1].turn + _AHEAD)
    context = structs.replace(
        conversation.context,
        prompt=structs.replace(prompt, blocks=[*prompt.blocks, later]),
        may_drop_thinking=False,
        renderer=renderer_for(resources, conversation),
    )
    return structs.replace(conversation, context=context)


def begin_if_it_pays(
    resources: Resources, conversation: Conversation, changes: Changes, inherited: Forms
) -> tuple[Conversation, Changes]:
    """Return the request and its changes with an epoch, or as they are with the reason for none.

    A delta cannot change what the provider holds, so it raises HistoryNeeded if its resend would begin an epoch.
    """
    if conversation.match.resumed and conversation.cache is None:  # the planner would take it for a cold one
        changes.no_epoch = "the state of the cache is unknown"
        return conversation, changes
    whole = _as_resent(conversation)
    context = structs.replace(whole.context, renderer=renderer_for(resources, whole))
    planned = _plan(structs.replace(whole, context=context), changes)
    if isinstance(planned, str):
        changes.no_epoch = planned
        return conversation, changes
    if conversation.match.resumed:
        raise HistoryNeeded(conversation, is_for_epoch=True)
    after, begun = planned
    after = structs.replace(after, context=conversation.context, forms=begun.over(inherited))
    return with_new_index(after), begun


def _plan(conversation: Conversation, changes: Changes) -> tuple[Conversation, Changes] | str:
    """Return the request and its changes with the best epoch, or the reason for none."""
    context = conversation.context
    shape = _shape(conversation, counts_newest=False)
    if shape.tokens < _least_tokens(conversation, shape):
        return _TOO_SHORT
    proposals = _proposals(conversation, shape)
    reason = _why_none_pays(proposals, _planner(conversation, shape), conversation.forms)
    if reason:
        return reason
    # A shorter request only makes an epoch look better, so the newest turn is counted only now that one might pay.
    planner = _planner(conversation, _shape(conversation, counts_newest=True))
    choice = planner.choose(_savings(proposals), min(proposal.latest for proposal in proposals))
    if choice is None:
        return "does not pay yet"

    overlay = Overlay(planner.first_origin(choice.start))
    for proposal in proposals:
        proposal.build(overlay)
    layers = planner.shape.layers
    start_turn = layers[choice.start - 1].turn if choice.start > static_length(layers) else -1
    epoch = _epoch_of(overlay, context, choice.trigger, start_turn)
    forms = conversation.forms
    after = conversation.with_forms(
        Forms(forms.blocks, overlay.head or forms.head, forms.notes, (*forms.epochs, epoch))
    )
    saved = planner.shape.tokens - sum(context.estimator.blocks([block for block in after.sent if not block.hidden]))
    if saved <= 0 or (choice.trigger == "pays" and not planner.pays(choice.start, saved)):
        return "does not pay yet"

    begun = copy(changes)
    begun.epoch = structs.replace(epoch, tokens_saved=saved)
    begun.no_epoch = ""
    begun.head = overlay.head or changes.head
    begun.steps = changes.steps | overlay.steps
    if context.renderer:
        begun.originals = changes.originals | context.renderer.originals
    return after, begun


def _least_tokens(conversation: Conversation, shape: Shape) -> int:
    """Return the least size for an epoch, which is twice as large while most of the request is warm.

    In a short conversation, the steps that the agent takes to get hidden text back cost more than hiding it saves.
    """
    least = conversation.settings[EpochOptions].epoch_min_tokens
    if is_nearly_full(shape.tokens, conversation.context.model.window):
        return 0
    entries = _readable_entries(conversation, shape)
    is_mostly_warm = bool(entries) and 2 * shape.sums[entries[-1]] > shape.tokens
    return 2 * least if is_mostly_warm else least


def _proposals(conversation: Conversation, shape: Shape) -> list[Proposal]:
    """Review the conversation, and return what each epoch step would change."""
    context = conversation.context
    first = 0 if context.may_drop_thinking else context.frozen
    rounds = [round_ for round_ in Review(conversation.applied, context).rounds() if round_.blocks[0].index >= first]
    sizes = dict.fromkeys(range(-1, len(context.prompt.blocks)), 0)  # -1 is for what is added ahead of all blocks
    for layer, size in zip(shape.layers, shape.sizes, strict=True):
        sizes[layer.origin] += size
    candidates = EpochCandidates(conversation.applied, conversation.forms.head, sizes, rounds[::-1])
    return [step.run(candidates, options, context) for step, options in conversation.settings.epoch_steps]


def _savings(proposals: list[Proposal]) -> list[Saving]:
    return [saving for proposal in proposals for saving in proposal.savings if saving.tokens > 0]


def _why_none_pays(proposals: list[Proposal], planner: Planner, forms: Forms) -> str | None:
    latest = min(proposal.latest for proposal in proposals)
    if planner.is_warm(latest) and not planner.is_large(max(proposal.least_tokens for proposal in proposals)):
        return "too short to give up its thinking"
    savings = _savings(proposals)
    if not savings:
        return "nothing is old enough and free to go"
    # A client compacts its history when the provider's count nears the window, so all that is hidden delays that.
    hidden = sum(epoch.tokens_saved for epoch in forms.epochs)
    if hidden and hidden + sum(saving.tokens for saving in savings) > _MOST_HIDDEN * planner.window:
        return "the client's history is long enough to be compacted"
    if planner.choose(savings, latest) is None:
        return "does not pay yet"
    return None


def _shape(conversation: Conversation, *, counts_newest: bool) -> Shape:
    """Return the request as the cache sees it. No epoch changes the newest turn, so counting that can wait."""
    sent = conversation.sent
    estimator = conversation.context.estimator
    model = conversation.context.model
    end = len(sent)
    while not counts_newest and end and sent[end - 1].turn == sent[-1].turn > 0:
        end -= 1
    newest = sent[end:]
    layers = layers_of(sent[:end], estimator.measure, conversation.memo, "plan", model.name) + layers_of(newest)
    measured = MeasuredLayers(layers, like=conversation.memo.kept.get("plan", ()))
    conversation.memo.kept["plan"] = measured
    shape = Shape(measured, measured.sums(estimator.scales), model.cache)
    if newest and is_nearly_full(shape.tokens + sum(map(estimator.at_most, newest)), model.window):
        return _shape(conversation, counts_newest=True)
    return shape


def _planner(conversation: Conversation, shape: Shape) -> Planner:
    context = conversation.context
    cache = conversation.cache or CacheState()
    affordable_loss = cache.saved_so_far
    if context.may_drop_thinking:
        affordable_loss += (_RISKED_AT_TYPED_TURN - TOLERATED_LOSS) * cache.direct
    if conversation.settings[GeneralOptions].expected_turns:  # the user has taken the risk of an early end
        affordable_loss = math.inf
    entries = _readable_entries(conversation, shape)
    return Planner(shape, entries, context.pricing, context.model.window, affordable_loss, context.may_drop_thinking)


def _readable_entries(conversation: Conversation, shape: Shape) -> list[int]:
    """Return the warm prefixes that a request could read, were it changed from there on."""
    cache = conversation.cache
    context = conversation.context
    if cache is None:  # if its reply was never seen, take a parent to be warm, and rewritable only from the start
        return [len(shape.layers)] if context.has_parent else []
    if not cache.holds_for(context.model.name):
        return []
    live = shape.live_entries(cache, conversation.reading.request.at)
    if live and shape.rules.kind == "automatic":
        return list(range(1, live[-1] + 1))
    if live and shape.rules.kind == "explicit":
        usable = {live[-1], *shape.marks}
        may_mark = context.takes_markers and conversation.settings.is_on(breakpoints.STEP)
        if may_mark and free_slots(conversation.limited, context.prompt.marker) > 0:
            usable.update(at for at in live[:-1] if shape.layers[at].turn != shape.layers[at - 1].turn)
        return [at for at in live if at in usable]
    return live[-LOOKBACK:]  # OpenAI looks for no earlier request's end


def _epoch_of(overlay: Overlay, context: Context, trigger: str, start_turn: int) -> Epoch:
    """Return the record of the epoch that the steps have built."""
    blocks = context.prompt.blocks
    keys = context.chain.keys
    changed = [*overlay.forms, *overlay.inputs, *(span[-1] for span in overlay.chunks)]
    masked = [blocks[index] for index, form in overlay.forms.items() if MASK in form.steps]
    return Epoch(
        turn=blocks[-1].turn,
        trigger=trigger,
        start=start_turn,
        edge=max((blocks[index].turn for index in changed), default=-1),
        forms={keys[index]: form for index, form in overlay.forms.items()},
        inputs={keys[index]: arguments for index, arguments in overlay.inputs.items()},
        chunks=tuple(overlay.chunks.values()),
        results_masked=sum(block.kind is Kind.RESULT for block in masked),
        images_masked=sum(len(block.images) for block in masked),
        thinking_before=context.chain.tip if overlay.thinking else b"",
        thinking_dropped=overlay.thinking,
    )
