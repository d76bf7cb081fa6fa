"""Turns a finished exchange into an event, and remembers it for comparing with the next.

The steps are: analyse the request (`analysis`), find the earlier one (`branches`, `deltas`), say what pxcache did
(`describe`) and what the client changed (`comparison`), work out the bill (`billing`), and explain a miss (`misses`,
`one_shots`). On an ordinary turn, each costs time only for what the request adds.
"""

from dataclasses import dataclass
from functools import partial

from msgspec import structs

from pxcache_core.agents.environment import describe_environment
from pxcache_core.catalog.models import Model, ModelTable
from pxcache_core.conversation.branch_store import Branch, BranchStore, Parked, cache_key
from pxcache_core.conversation.exchange import Exchange, Role
from pxcache_core.conversation.recurrence import WARMED, warm_up_key
from pxcache_core.costs.cache import CACHE_STATES, CacheState
from pxcache_core.costs.measured import MeasuredLayers
from pxcache_core.costs.prices import FindModel
from pxcache_core.costs.tokens import CALIBRATIONS
from pxcache_core.costs.waits import USAGE_STATS, WaitingFor
from pxcache_core.diagnostics import deltas, habits, landmarks, rereads
from pxcache_core.diagnostics.analysis import analyse
from pxcache_core.diagnostics.billing import Account, Counted
from pxcache_core.diagnostics.branches import BranchSearch
from pxcache_core.diagnostics.comparison import Comparison
from pxcache_core.diagnostics.describe import Description, describe, epoch_report
from pxcache_core.diagnostics.details import DETAILS, Detail, project_hash
from pxcache_core.diagnostics.diff import changed_settings
from pxcache_core.diagnostics.event import Bill, Event, Relation
from pxcache_core.diagnostics.misses import MissInquiry
from pxcache_core.diagnostics.one_shots import OneShot, Overlap
from pxcache_core.diagnostics.outcome import Outcome, begin_event
from pxcache_core.diagnostics.tool_use import tool_use
from pxcache_core.diagnostics.traces import Traces
from pxcache_core.prompt.layers import Layers
from pxcache_core.prompt.usage import Usage
from pxcache_core.store.chain import digest
from pxcache_core.store.records import WARM_UPS, updates_in
from pxcache_core.store.table import SHARED_SCOPE
from pxcache_core.store.view import LedgerView

_NO_DETAIL = Detail()


@dataclass
class Diagnosis:
    """A request's event, with what only this process may know of it. The last three fields are of an answered turn."""

    event: Event
    detail: Detail = _NO_DETAIL
    earlier: Layers = ()  # of the request that it was compared with, as the client sent that
    branch: bytes = b""  # the key under which it is remembered
    cache: CacheState | None = None  # what it left in the provider's cache
    tokens: int = 0  # its input, or 0 if the provider did not say


class Diagnoser:
    """Diagnoses the requests of one engine. Any thread may use it."""

    def __init__(self, models: ModelTable, *, describes: bool = True) -> None:
        """Without `describes`, an event has the bill, the miss and the epoch, but nothing on layers or tools."""
        self._models = models
        self._describes = describes
        self._traces = Traces(stores=describes)

    def forget(self, prefix: bytes) -> None:
        """Drop the text that is held of the tenant whose keys start with `prefix`."""
        self._traces.forget(prefix)

    def diagnose(self, view: LedgerView, exchange: Exchange, outcome: Outcome) -> Diagnosis:
        """Return the request's event, and stage in `view` what the next request will be compared with."""
        if exchange.request.bypass and view.get(WARM_UPS, digest(exchange.request.body)):
            event = outcome.complete(begin_event(exchange, "skipped"))
            event.skipped = "a warm-up, which `pxcache warmup` logs itself"
            event.usage = Usage()
            event.hit_rate = None
            return Diagnosis(event)
        case = _Case(view, self._traces, exchange, outcome)
        if self._describes:
            case.describe()
        if exchange.role is Role.TURN:
            case.compare()
        if exchange.role is not Role.COUNT and outcome.was_taken:
            case.settle(partial(self._models.find, exchange.request.host))
        return case.result


class _Case:
    """The diagnosis of one request while it is made."""

    def __init__(self, view: LedgerView, traces: Traces, exchange: Exchange, outcome: Outcome) -> None:
        self._view = view
        self._traces = traces
        self._exchange = exchange
        self._reply = outcome.reply
        self._counted: Counted | None = outcome.counted and outcome.counted.completed(outcome.reply.usage.size)
        self._store = BranchStore(view, exchange.memo)
        view.expect(USAGE_STATS, b"")
        analysis = analyse(exchange)
        self._analysis = analysis

        client = analysis.client.layers
        sent = analysis.sent.layers
        held = None
        held_sealed_chars: int | None = 0
        if exchange.match.resumed:
            whole = deltas.fill_in(view, self._store, exchange, outcome.reply, client, sent)
            held, client, sent, held_sealed_chars = whole
        self._sealed_chars = None  # stays None if the request's size is only a guess
        if held_sealed_chars is not None and not analysis.sent.is_size_guessed:
            self._sealed_chars = held_sealed_chars + analysis.sent.sealed_chars
        if exchange.role is not Role.COUNT and outcome.was_taken and self._sealed_chars is not None:
            _calibrate(view, exchange, sent, self._sealed_chars, outcome.reply.usage)

        summary = analysis.landmarks.summary
        compare = partial(Comparison, view, traces, exchange, client, summary)
        self._search = BranchSearch(view, self._store, exchange, client, compare)
        self._is_searched = client.head < len(client) and not exchange.match.resumed and exchange.role is not Role.COUNT
        self._compared = compare(held) if held else None
        if self._is_searched:
            self._compared = self._search.find(has_summary=summary is not None)
        self._earlier = self._compared.branch if self._compared else None

        scales = exchange.context.estimator.scales
        self._client = analysis.shape(exchange, client, scales, sent=False)
        self._sent = analysis.shape(exchange, sent, scales, sent=True)
        self._event = self._new_event(outcome)
        self._description: Description | None = None
        self.result = Diagnosis(self._event, earlier=self._earlier.client if self._earlier else ())

    def _new_event(self, outcome: Outcome) -> Event:
        exchange = self._exchange
        event = outcome.complete(begin_event(exchange, exchange.role))
        if self._earlier:
            event.conversation = self._earlier.conversation
        elif exchange.role is Role.TURN and outcome.was_taken:
            event.conversation = event.id
        if exchange.prompt.blocks:
            event.turn = exchange.prompt.blocks[-1].turn + 1
        if exchange.changes.epoch:
            event.epoch = epoch_report(exchange.changes.epoch, exchange)
        return event

    def describe(self) -> None:
        """Note in the event what the request holds, and what pxcache did to it."""
        exchange = self._exchange
        analysis = self._analysis
        event = self._event
        event.client = analysis.client.prefixes(self._client.layers, exchange.request.body)
        event.sent = analysis.sent.prefixes(self._sent.layers, exchange.body)
        event.instructions_sha256 = analysis.landmarks.instructions_sha256
        event.first_message_sha256 = analysis.landmarks.first_message_sha256
        event.unknown_tags = list(analysis.landmarks.unknown_tags)
        self._description = describe(event, exchange, analysis, self._client.tokens)
        if exchange.role is Role.TURN and self._compared is None:
            opening = "\n".join(block.text for block in landmarks.opening(exchange.prompt.blocks))
            self.result.detail = Detail(environment=describe_environment(opening))
            event.project_sha256 = project_hash(self.result.detail.environment.folder)

    def compare(self) -> None:
        """Note in the event how the request relates to the earlier one."""
        event = self._event
        compared = self._compared
        if compared is None:
            event.relation = Relation.CONTINUES if self._exchange.match.resumed else Relation.NEW
            if self._search.latest_with_head():
                event.static_prefix_held = True
            return
        event.relation = compared.relation
        event.compared_with = compared.branch.event
        event.static_prefix_held = compared.has_same_head
        event.changed_tags = landmarks.changed_tags(compared.branch.tags, self._analysis.landmarks.tags)
        change = compared.change_from("tools")
        if change:
            event.divergence = change.found
            self.result.detail = Detail(change.excerpt)

    def settle(self, find_model: FindModel) -> None:
        """Work out the bill and the miss of a request that the provider took, and stage the records for the next."""
        exchange = self._exchange
        event = self._event
        earlier = self._earlier
        settings = {name: digest(value)[:8] for name, value in exchange.prompt.settings.items()}
        changes = []
        if earlier:
            changes = changed_settings(earlier.model, earlier.settings, exchange.model.name, settings)
        switched_to = None
        if earlier and changes:
            switched_to = earlier.parked.get(cache_key(exchange.model.name, settings), Parked())
        if earlier and switched_to and self._keeps_effort(changes):
            changes = []
            switched_to = self._after_new_effort(earlier, switched_to)
        one_shot = None
        if event.relation is Relation.NEW and self._is_searched:
            one_shot = OneShot(self._search, exchange, self._client)
        account = self._account(one_shot, switched_to)
        bill = account.bill(exchange.model, event.time, find_model, len(exchange.request.body))
        event.bill = bill
        if exchange.role is Role.SIDE:
            return

        only_warms = habits.is_warming(exchange, event)
        waiting_for = habits.waiting_for(exchange, event, self._reply, earlier, only_warms=only_warms)
        own = self._as_branch(account, bill, settings, one_shot, waiting_for)
        model = exchange.model.at_tiers(event.usage.tiers)
        if self._description:
            event.rereads = rereads.charges(exchange, bill, self._description.rereads)
            event.holdout = rereads.holdout_of(exchange)
            event.tools = tool_use(account, model, self._analysis.client.namespaces, self._reply, own.renamed_tools)
        event.cache_expires = own.sent_cache.expires or None
        if self._compared:
            self._explain(MissInquiry(self._compared, account, own, changes), model)
        if one_shot and one_shot.overlap:
            self._explain_one_shot(one_shot.overlap, account, model)
        if exchange.is_renewable and not only_warms:  # warming ends no wait
            habits.learn(self._view, exchange, event, account, earlier, own)
        self._remember(own, one_shot)

    def _keeps_effort(self, changes: list[str]) -> bool:
        """Return whether the client changed only its effort, and the first-seen one went out beside an update."""
        exchange = self._exchange
        has_update = any(update.effort for update in updates_in(exchange.forms.notes))
        return has_update and changes == [f"{exchange.wire.effort_holder}.effort"]

    def _after_new_effort(self, earlier: Branch, parked: Parked) -> Parked:
        """Return all of the sent request's entries, and those that the client's own would have had at best.

        Some models keep the entries for the head through a change of effort, so no saving is claimed for those.
        """
        head = self._client.layers.head
        keys = {self._client.key(length) for length in range(1, head + 1)}
        of_head = {key: entry for key, entry in earlier.client_cache.entries.items() if key in keys}
        return Parked(of_head | parked.client, earlier.sent_cache.entries)

    @property
    def _was_rewritten(self) -> bool:
        """Whether pxcache has changed this request or an earlier one of its conversation."""
        return self._exchange.changed or bool(self._earlier and self._earlier.rewritten)

    def _account(self, one_shot: OneShot | None, switched_to: Parked | None) -> Account:
        earlier = self._earlier
        place = self._event.divergence
        if one_shot and one_shot.overlap:
            earlier = one_shot.overlap.entries
            place = one_shot.overlap.change.found
        return Account(
            self._client,
            self._sent,
            earlier,
            self._reply.usage,
            self._event.time,
            changed=self._was_rewritten,
            counted=self._counted,
            offset=(place and place.offset) or 0,
            switched_to=switched_to,
            head_is_shared=self._head_is_shared,
        )

    def _head_is_shared(self) -> bool:
        """Return whether a warm-up or another conversation is known to keep this request's head in the cache."""
        exchange = self._exchange
        now = exchange.request.at
        warmed = self._view.get(WARMED, warm_up_key(exchange.prompt, exchange.model))
        if warmed is not None and now - warmed <= exchange.model.cache.seconds():
            return True
        latest = self._search.latest_with_head()
        return latest is not None and now <= latest.sent_cache.expires

    def _explain(self, inquiry: MissInquiry, model: Model) -> None:
        miss = inquiry.miss(model)
        self._event.miss = miss
        if miss and miss.place and miss.place != self._event.divergence:
            change = inquiry.compared.blame_from(miss.place.section)
            if change and change.found == miss.place:
                self.result.detail = structs.replace(self.result.detail, miss_excerpt=change.excerpt)

    def _explain_one_shot(self, overlap: Overlap, account: Account, model: Model) -> None:
        self._event.miss = overlap.miss(account, model)
        if self._event.miss:
            self._event.compared_with = overlap.branch.event
            self.result.earlier = overlap.branch.client
            self.result.detail = structs.replace(self.result.detail, miss_excerpt=overlap.change.excerpt)

    def _as_branch(
        self,
        account: Account,
        bill: Bill,
        settings: dict[str, bytes],
        one_shot: OneShot | None,
        waiting_for: WaitingFor | None,
    ) -> Branch:
        exchange = self._exchange
        event = self._event
        compared = self._compared
        model = exchange.model.name
        key = event.id.encode()
        missed = account.missed_prediction
        parked = {}
        renamed_tools = self._analysis.landmarks.renamed_tools
        alike = one_shot.earlier_alike + 1 if one_shot else 0
        if compared:
            alike = compared.branch.alike
            if compared.succeeds and not exchange.request.is_replay:  # the client's request stays its branch's newest
                key = compared.branch.key
            missed = missed and not compared.has_other_caller
            parked = compared.branch.parked_beside(cache_key(model, settings), event.time)
            if exchange.match.resumed:  # the provider may hold the tools
                renamed_tools = compared.branch.renamed_tools | renamed_tools
        client_cache, sent_cache = account.caches_after(model, bill, missed=missed)
        ends_hidden = any(block.hidden for block in exchange.prompt.blocks[-1:])
        return Branch(
            key=key,
            conversation=event.conversation,
            event=event.id,
            at=event.time,
            model=model,
            settings=settings,
            client=self._client.layers,
            sent=self._sent.layers,
            client_cache=client_cache,
            sent_cache=structs.replace(sent_cache, branch=key, waiting_for=waiting_for),
            reported=None if ends_hidden else self._reply.usage.size,
            billing_line=landmarks.billing_line(self._analysis.client.cached),
            tags=self._analysis.landmarks.tags,
            rewritten=self._was_rewritten,
            epochs=len(exchange.forms.epochs),
            counted=self._counted.cacheable if self._counted else None,
            context=account.context,
            caller=exchange.request.caller,
            parked=parked,
            renamed_tools=renamed_tools,
            alike=alike,
        )

    def _remember(self, own: Branch, one_shot: OneShot | None) -> None:
        exchange = self._exchange
        new = self._compared.new_layers if self._compared else own.client
        blocks = [exchange.prompt.blocks[layer.origin] for layer in new if layer.origin >= 0]
        stored = self._traces.remember(self._view, blocks)
        stored |= self._store.records(own, self._earlier)
        stored |= self._search.records(own.key, one_shot.keys if one_shot else [])
        stored |= deltas.records(exchange, self._reply, own, self._sealed_chars)
        if exchange.turn:
            stored |= CACHE_STATES.record(exchange.match.key, own.sent_cache)
        if self.result.detail != _NO_DETAIL:
            stored |= DETAILS.record(own.event.encode(), self.result.detail)
        self._view.stage(exchange.match.own_scope, stored)
        self.result.branch = own.key
        self.result.cache = own.sent_cache
        self.result.tokens = own.reported or own.context or 0


def _calibrate(view: LedgerView, exchange: Exchange, sent: MeasuredLayers, sealed_chars: int, usage: Usage) -> None:
    """Learn from the reported size of a request how its model counts each kind of text."""
    if exchange.prompt.trimmed or usage.compacted or not usage.size:
        return
    estimator = exchange.context.estimator
    better = estimator.calibrated(sent.text_tokens, sent.other_tokens, sealed_chars, usage.size)
    if better:
        estimator.scales = better.scales
        view.stage(SHARED_SCOPE, CALIBRATIONS.record(exchange.model.name.encode(), better))
