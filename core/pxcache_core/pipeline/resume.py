"""Finds what a request builds on: its lineage in the ledger, and its parent's checkpoint if that is in memory."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import NamedTuple

from msgspec import structs

from pxcache_core.agents.tools import ToolCatalog, Use
from pxcache_core.catalog.models import Model, ModelTable
from pxcache_core.costs.cache import CACHE_STATES, HORIZON, CacheState, Pricing
from pxcache_core.costs.tokens import CALIBRATIONS, Calibration, Estimator, Measure
from pxcache_core.formats import ANTHROPIC, CONVERSE
from pxcache_core.formats.shell_calls import is_hosted
from pxcache_core.pipeline import blame
from pxcache_core.pipeline.checkpoint import Checkpoint, Checkpoints, advance
from pxcache_core.pipeline.holdout import HELD_OUT, group_of
from pxcache_core.pipeline.lifetimes import with_lifetime
from pxcache_core.pipeline.parsing import Parsed
from pxcache_core.pipeline.recurrence import Lookup, Recurrence, is_learnt, takes_markers
from pxcache_core.pipeline.settings import GeneralOptions, HoldoutOptions, Settings
from pxcache_core.prompt.blocks import Kind, Marker, Prompt
from pxcache_core.prompt.lru import Lru
from pxcache_core.prompt.memo import PrefixMemo
from pxcache_core.steps import breakpoints, drop_thinking
from pxcache_core.steps.recall import NOTHING_HIDDEN, HiddenContent
from pxcache_core.steps.renderer import PageCache
from pxcache_core.steps.step import Context
from pxcache_core.store import records
from pxcache_core.store.assemble import AppliedForms, Capabilities
from pxcache_core.store.chain import digest
from pxcache_core.store.lineage import Lineage, as_legacy, find_lineage
from pxcache_core.store.records import IMAGE, Forms, Turn
from pxcache_core.store.session import CachedLedger, Session, tenant_prefix


@dataclass
class SharedCaches:
    """What all requests share. Every cache here is bounded, and losing one costs only time."""

    ledger: CachedLedger
    models: ModelTable
    tools: ToolCatalog
    caller_of: Callable[[Session, bytes], bytes]  # reads a branch's `Request.caller`, which the diagnosis stores
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    forecasts: Checkpoints = field(default_factory=Checkpoints)  # of requests that were planned and not sent
    measures: Lru[bytes, Measure] = field(default_factory=lambda: Lru(30_000))  # token counts, by a block's digest
    pages: PageCache = field(default_factory=lambda: Lru(8 * 2**20))
    touched: Lru[bytes, float] = field(default_factory=lambda: Lru(10_000))  # ledger scope -> when last marked as used

    def forget(self, prefix: bytes) -> None:
        """Drop what is held of the tenant whose keys start with `prefix`."""
        for cache in (self.ledger, self.checkpoints, self.forecasts):
            cache.forget(prefix)
        self.pages.drop_where(lambda key: tenant_prefix(key[0]) == prefix)
        self.touched.drop_where(lambda scope: scope.startswith(prefix))


class Resumed(NamedTuple):
    """A request under the forms that were sent before, ready for the steps."""

    checkpoint: Checkpoint
    earlier: Checkpoint | None  # of its own first try, or of its parent or another request that it holds
    context: Context
    settings: Settings  # without the steps that the conversation must avoid
    cache: CacheState | None  # what the parent left in the provider's cache, if its reply was seen
    group: str = ""  # in the holdout
    recurrence: Recurrence | None = None  # None where pxcache can set no markers


def confirmation_key(host: str, model: Model) -> bytes:
    return digest(host, model.name)


def resume(
    caches: SharedCaches, session: Session, parsed: Parsed, asked: Lineage, settings: Settings, *, undo: bool = False
) -> Resumed:
    """Look the request up, and apply the stored forms. With `undo`, as they stood when the provider last answered."""
    request, model = parsed.request, caches.models.find(parsed.request.host, parsed.prompt.model)
    like = None if undo else caches.checkpoints.get(request.tenant, parsed.source)
    shared = parsed.reused if like and _shares_blocks(like, parsed) else 0
    known = like.as_known(shared) if like else None
    session.expect(CALIBRATIONS, model.name.encode())
    session.expect(records.CONFIRMED, confirmation_key(request.host, model))
    lookup = Lookup(session, parsed, model) if settings.is_on(breakpoints.STEP) and is_learnt(parsed, model) else None
    if known:
        session.expect(CACHE_STATES, known.key)
        session.expect(records.REFUSALS, known.turn.conversation)
    lineage = find_lineage(session, parsed.prompt, asked, known, undo=undo, of_parent=[CACHE_STATES])
    if lineage.chain.is_legacy:
        parsed = structs.replace(parsed, prompt=as_legacy(parsed.prompt))
    parent, earlier = lineage.parent, None if undo else _earlier(caches, session, parsed, lineage)
    session.expect(CACHE_STATES, parent.key if parent else b"")
    avoided = blame.withheld(lineage)
    turn = lineage.turn or (parent and parent.turn)
    if turn and session.get(records.REFUSALS, turn.conversation):
        avoided |= {IMAGE}
    group = group_of(parsed, lineage, settings[HoldoutOptions].holdout_percent)
    settings = Settings.of("observe") if group == HELD_OUT else settings.after(turn.rereads if turn else {})
    settings = settings.without(avoided) if avoided else settings
    shared = shared if earlier is like and not lineage.chain.is_legacy else 0
    context = context_of(caches, session, parsed, lineage, settings, _uses(caches, parsed, lineage, earlier, shared))
    context = with_lifetime(session, request, lineage, context)
    start = untouched(parsed, lineage, context, Forms())
    if earlier:
        settled = shared if _has_same_notes(earlier, lineage, shared) else 0
        start = structs.replace(earlier, parsed=parsed, lineage=lineage, uses=context.uses, settled=settled, index=None)
    start = structs.replace(start, held=_held_by_provider(lineage, earlier))
    cache = session.get(CACHE_STATES, parent.key) if parent else None
    if lineage.inherited and not lineage.inherited.screened:
        lineage.owner = _recorded_owner(caches, session, lineage.inherited, cache) or request.caller
    recurrence = lookup.find(_lifetime(context), cache, has_parent=parent is not None) if lookup else None
    context = structs.replace(context, reuse=recurrence.worthwhile) if recurrence else context
    return Resumed(advance(start, lineage.sent, context), earlier, context, settings, cache, group, recurrence)


def _recorded_owner(caches: SharedCaches, session: Session, turn: Turn, cache: CacheState | None) -> bytes:
    """Return the caller of a conversation that an earlier release began; empty if the ledger does not show one."""
    if owner := session.get(records.OWNERS, turn.conversation):
        return owner
    return caches.caller_of(session, cache.branch) if cache else b""


def _held_by_provider(lineage: Lineage, earlier: Checkpoint | None) -> HiddenContent:
    """Return what is hidden in the turns that a delta leaves out. Only the last request's checkpoint has that."""
    if lineage.resumed is None:
        return NOTHING_HIDDEN
    return earlier.hidden_content() if earlier else HiddenContent({}, is_complete=False)


def _lifetime(context: Context) -> int:
    """Return how long the request's last entry will live, in seconds."""
    marker, rules = _last_marker(context.prompt), context.model.cache
    return max(rules.seconds(context.lifetime), rules.seconds(marker.lifetime if marker else ""))


def _last_marker(prompt: Prompt) -> Marker | None:
    return next((block.marker for block in reversed(prompt.blocks) if block.marker), prompt.marker)


def untouched(parsed: Parsed, lineage: Lineage, context: Context, forms: Forms) -> Checkpoint:
    """Return the checkpoint of a request that goes as it came, for the reasons in `forms`."""
    return Checkpoint(
        parsed=parsed,
        lineage=lineage,
        forms=forms,
        applied=AppliedForms(context.capabilities._replace(reads_pages=False), forms.blocks),
        sent=parsed.prompt.blocks,
        uses=context.uses,
        totals=PrefixMemo(),
    )


def _shares_blocks(checkpoint: Checkpoint, parsed: Parsed) -> bool:
    """Return whether the request was parsed from this checkpoint, and not from one that it has since replaced."""
    last, blocks = parsed.reused - 1, checkpoint.parsed.prompt.blocks
    return 0 <= last < len(blocks) and blocks[last] is parsed.prompt.blocks[last]


def _has_same_notes(earlier: Checkpoint, lineage: Lineage, shared: int) -> bool:
    """Return whether the request has the earlier one's notes, and no others among its first `shared` blocks."""
    was, now, keys = earlier.forms.notes, lineage.sent.notes, lineage.chain.keys
    later = {keys[index] for index in takewhile(lambda index: index >= shared, reversed(keys))}
    return now[: len(was)] == was and all(note.after in later for note in now[len(was) :])


def _earlier(caches: SharedCaches, session: Session, parsed: Parsed, lineage: Lineage) -> Checkpoint | None:
    for key in (lineage.key, lineage.parent.key if lineage.parent else b""):
        found = caches.checkpoints.get(parsed.request.tenant, key)
        if (
            found
            and found.lineage.plain == lineage.plain
            and (known := found.as_known(0))
            and known.is_current(session)
        ):
            return found
    return _ancestor(caches, session, parsed, lineage)


def _ancestor(caches: SharedCaches, session: Session, parsed: Parsed, lineage: Lineage) -> Checkpoint | None:
    """Return the checkpoint of a request that this one holds, but perhaps for its last block, under the same forms.

    That block may have been a reminder, and other proxies may have served the turns since. A request whose reply can be
    continued by id must be held whole: its checkpoint would be used up here, and a delta cannot rebuild the index.
    """
    found = caches.checkpoints.get(parsed.request.tenant, parsed.source)
    if found is None or found.lineage.plain != lineage.plain:
        return None
    may_be_continued = found.parsed.route.wire.stores_responses(found.parsed.prompt.body)
    last = islice(reversed(found.lineage.chain.keys.values()), 1 if may_be_continued else 2)
    if set(last).isdisjoint(reversed(lineage.chain.keys.values())):
        return None
    is_alike = lineage.sent.head in (None, found.forms.head) and found.forms.epochs == lineage.sent.epochs
    return found if is_alike and (known := found.as_known(0)) and known.is_current(session) else None


def _uses(
    caches: SharedCaches, parsed: Parsed, lineage: Lineage, earlier: Checkpoint | None, shared: int
) -> dict[bytes, Use]:
    keys, uses = lineage.chain.keys, dict(earlier.uses) if earlier else {}
    for index in takewhile(lambda index: index >= shared, reversed(keys)):
        block = parsed.prompt.blocks[index]
        # Without a use, a result that a program reads is neither changed, pointed at nor taken to supersede another.
        if keys[index] not in uses and block.call and not block.for_program:
            uses[keys[index]] = caches.tools.use(block.call).given(block.text)
    return uses


def context_of(
    caches: SharedCaches, session: Session, parsed: Parsed, lineage: Lineage, settings: Settings, uses: dict[bytes, Use]
) -> Context:
    request, prompt, wire = parsed.request, parsed.prompt, parsed.route.wire
    model = caches.models.find(request.host, prompt.model).with_lifetime(prompt.lifetime)
    vision, host, rules = None if prompt.shrinks_images else model.vision, model.host, model.cache
    frozen = _frozen(prompt, native=wire in (ANTHROPIC, CONVERSE)) if lineage.is_bound else 0
    # A gateway may serve some other model under this name, and drop images without a word.
    confirmed = host.trusts_model_id or bool(session.get(records.CONFIRMED, confirmation_key(request.host, model)))
    in_results = wire.images_in_results and (vision is None or vision.in_results)
    reads_pages = vision is not None and (confirmed or frozen > 0)
    # Pages that do not go inside a result follow it, and some turns may hold nothing but results.
    pages_follow = wire.images_in_results and not in_results
    has_room_for_pages = not (pages_follow and any(block.only_results for block in prompt.blocks))
    marker = _last_marker(prompt)
    turns = settings[GeneralOptions].expected_turns or HORIZON
    return Context(
        settings=settings,
        prompt=prompt,
        chain=lineage.chain,
        uses=uses,
        model=model,
        capabilities=Capabilities(wire, reads_pages, in_results, has_history=lineage.resumed is not None),
        estimator=Estimator(model, session.get(CALIBRATIONS, model.name.encode()) or Calibration(), caches.measures),
        pricing=Pricing(rules.read, rules.write_price(marker.lifetime if marker else ""), turns),
        frozen=frozen,
        has_bound_thinking=frozen > 0 or (lineage.is_bound and lineage.resumed is not None),
        may_drop_thinking=frozen > 0 and drop_thinking.applies(prompt, wire, settings[drop_thinking.ThinkingOptions]),
        takes_markers=takes_markers(wire, model),
        takes_pages=vision is not None and confirmed and has_room_for_pages,
        has_parent=lineage.parent is not None,
        can_get_history=lineage.resumed is None or request.can_resend,
        has_shell=_has_shell(caches.tools, prompt, uses),
    )


def _has_shell(catalog: ToolCatalog, prompt: Prompt, uses: dict[bytes, Use]) -> bool:
    """Return whether the agent can run a command on its own side. If the request lists no tools, its calls tell."""
    tools = prompt.tools
    if not tools:
        return any(catalog.is_shell(use.name) for use in uses.values())
    return any(catalog.is_shell(tool.name) for tool in tools if not is_hosted(tool.node))


def _frozen(prompt: Prompt, *, native: bool) -> int:
    """Return how many blocks end with the last bound thinking. Each gateway has its own field for it in a reply."""
    signed = (b for b in reversed(prompt.blocks) if (b.kind is Kind.THINKING if native else b.role == "assistant"))
    return next((block.index + 1 for block in signed), 0)
