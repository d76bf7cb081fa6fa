"""Turns a finished exchange into an event, and remembers it for comparing with the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from msgspec import Struct, structs

from pxcache_core.agents.environment import Environment, describe_environment
from pxcache_core.catalog.models import Model, ModelTable
from pxcache_core.costs.cache import CACHE_STATES, CacheState, Shape
from pxcache_core.costs.prices import FindModel
from pxcache_core.costs.waits import HABITS
from pxcache_core.diagnostics import deltas, habits, landmarks, reminders, rereads
from pxcache_core.diagnostics.analysis import RequestAnalysis, analyse
from pxcache_core.diagnostics.billing import Account, Bill, Counted
from pxcache_core.diagnostics.branch_store import (
    ANCHORS,
    BRANCHES,
    STORED_RESPONSES,
    Branch,
    Parked,
    StoredResponse,
    branch_records,
    cache_key,
    load_branches,
)
from pxcache_core.diagnostics.branches import Anchors, ParentMatch, Relation, find_match
from pxcache_core.diagnostics.causes import Comparison, explain
from pxcache_core.diagnostics.describe import describe_sizes, prefixes
from pxcache_core.diagnostics.diff import Break, Excerpt, changed_settings, split_from
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.one_shots import OneShot, Overlap
from pxcache_core.diagnostics.outcome import Outcome, begin_event
from pxcache_core.diagnostics.tool_use import renamed_tools, tool_use
from pxcache_core.diagnostics.traces import Change, Traces
from pxcache_core.diagnostics.unrepaired import first_unrepaired
from pxcache_core.formats.base import marker_of
from pxcache_core.pipeline.exchange import Exchange, Role
from pxcache_core.pipeline.recurrence import WARMED, warm_up_key
from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import BlockFingerprint, layers_of, messages_of, same_layers, static_length
from pxcache_core.prompt.usage import Usage
from pxcache_core.steps import repair
from pxcache_core.store.chain import digest
from pxcache_core.store.lineage import response_key
from pxcache_core.store.records import WARM_UPS
from pxcache_core.store.session import Session, Table


class Detail(Struct, frozen=True, omit_defaults=True):
    """What a report shows only on request, because it is prompt text. It is kept in the ledger, not in the log."""

    excerpt: Excerpt | None = None  # at the event's divergence
    environment: Environment = Environment()
    miss_excerpt: Excerpt | None = None  # at the place of its miss, if that is another


DETAILS = Table(b"d", Detail)  # by event id


@dataclass(frozen=True)
class Diagnosis:
    event: Event
    detail: Detail
    earlier: Sequence[BlockFingerprint]  # of the request that it was compared with, as the client sent that
    layers: Sequence[BlockFingerprint]
    branch: bytes  # where it is remembered, if it was answered
    cache: CacheState | None = None
    tokens: int = 0


def expect_usual(session: Session, exchange: Exchange) -> None:
    """Queue what the diagnosis reads for a request that extends its parent, so that it joins an earlier round trip."""
    session.expect(HABITS, b"")
    if exchange.cache:
        session.expect(BRANCHES, exchange.cache.branch)


class Diagnoser:
    def __init__(self, models: ModelTable) -> None:
        self._models = models
        self._analyses: WeakKeyDictionary[Exchange, RequestAnalysis] = WeakKeyDictionary()
        self._traces = Traces()

    def analysis(self, exchange: Exchange) -> RequestAnalysis:
        """Return the part of the diagnosis that needs no reply. It is worked out once."""
        return self._analyses.get(exchange) or self._analyses.setdefault(exchange, analyse(exchange))

    def forget(self, prefix: bytes) -> None:
        self._traces.forget(prefix)

    def diagnose(self, session: Session, exchange: Exchange, outcome: Outcome, stored: dict[bytes, Any]) -> Diagnosis:
        """Return the request's event, and add to `stored` what the next request will be compared with."""
        if exchange.request.bypass and session.get(WARM_UPS, digest(exchange.request.body)):
            event = outcome.complete(begin_event(exchange, "skipped"))
            event.skipped, event.usage, event.hit_rate = "a warm-up, which `pxcache warmup` logs itself", Usage(), None
            return Diagnosis(event, Detail(), [], [], b"")
        case = _Case(session, exchange, outcome, self.analysis(exchange), self._traces)
        if exchange.role is Role.TURN:
            case.compare()
        if exchange.role is not Role.COUNT and outcome.was_taken:
            counted = outcome.counted and outcome.counted.completed(outcome.reply.usage.size)
            stored |= case.settle(counted, partial(self._models.find, exchange.request.host))
        earlier = case.compared.client if case.compared else []
        return Diagnosis(case.event, case.detail, earlier, case.client.layers, case.stored_as, case.cache, case.tokens)


class _Case:
    """The diagnosis of one request while it is made."""

    def __init__(
        self, session: Session, exchange: Exchange, outcome: Outcome, analysis: RequestAnalysis, traces: Traces
    ) -> None:
        self.session, self.exchange, self.reply, self.analysis = session, exchange, outcome.reply, analysis
        self.traces, self.detail, self.stored_as = traces, Detail(), b""
        self.cache: CacheState | None = None
        self.tokens = 0
        self._changes: dict[str, Change | None] = {}
        self.match, client, sent = ParentMatch(Relation.NEW), analysis.client, analysis.sent
        if exchange.match.resumed:
            self.match, client, sent = self._continue(client, sent)
        self.client, self.sent = self._shape(client, "client"), self._shape(sent, "sent")
        self.anchors = Anchors(client, exchange.request.credential, reminders.first_line(exchange.prompt))
        if not exchange.match.resumed and self.anchors.messages and exchange.role is not Role.COUNT:
            self.match = self._parent() or find_match(
                session, self.anchors, exchange.request.at, analysis.summary, self._same_agent
            )
        event = self.event = outcome.complete(analysis.event)
        opens = exchange.role is Role.TURN and outcome.was_taken
        is_new = opens and self.match.relation is Relation.NEW and self.anchors.messages
        self.one_shot = OneShot(session, traces, exchange, self.client) if is_new else None
        self.compared = self.match.branch
        event.conversation = self.match.branch.conversation if self.match.branch else event.id if opens else ""
        event.client = prefixes(self.client, exchange.prompt.blocks, len(exchange.request.body))
        event.sent = prefixes(self.sent, exchange.blocks, len(exchange.body))
        event.warnings = [*exchange.warnings, *event.warnings]
        describe_sizes(event, exchange, analysis.client, self.client.tokens)

    def _shape(self, layers: list[BlockFingerprint], name: str) -> Shape:
        exchange = self.exchange
        sizes, prompt = exchange.context.estimator.sizes(layers), exchange.prompt
        if summary := self.analysis.compacted_before:
            sizes = [
                size * (layer.turn < 0 or layer.origin >= summary) for layer, size in zip(layers, sizes, strict=True)
            ]
        if name == "sent":  # it may have gone out with a longer lifetime, or have declined the automatic marker
            prompt = structs.replace(prompt, body=exchange.value, marker=prompt.marker and marker_of(exchange.value))
        return Shape(layers, sizes, exchange.model.cache, prompt, (exchange.memo, name))

    def _parent(self) -> ParentMatch | None:
        """Return the lineage's parent, if that was answered and the request only adds to it."""
        cache = self.exchange.cache
        for branch in load_branches(self.session, [cache.branch] if cache else []):
            if self.anchors.shared_with(branch)[0] == len(branch.client) < len(self.anchors.layers):
                return ParentMatch(Relation.EXTENDS, branch)
        return None

    def _continue(
        self, client: list[BlockFingerprint], sent: list[BlockFingerprint]
    ) -> tuple[ParentMatch, list[BlockFingerprint], list[BlockFingerprint]]:
        """Return a delta's parent, and its layers with those that the provider holds."""
        response = self.exchange.prompt.continues
        sections = self.exchange.prompt.held_sections
        keys = self._response_key(response), response.encode()  # the second as ledger version 1 named it
        for stored in self.session.get_many(STORED_RESPONSES, keys).values():
            for branch in load_branches(self.session, [stored.branch]):
                client = deltas.continued(branch.client, stored.client_length, stored.reply, client, sections)
                sent = deltas.continued(branch.sent, stored.sent_length, stored.reply, sent, sections)
                return ParentMatch(Relation.CONTINUES, branch), client, sent
        unseen = max((self.reply.usage.input or 0) - sum(self.exchange.context.estimator.sizes(sent)), 0)
        client, sent = (deltas.after_unknown(response, unseen, layers) for layers in (client, sent))
        return ParentMatch(Relation.CONTINUES), client, sent

    def _response_key(self, response: str) -> bytes:
        return response_key(response, self.exchange.request.host, self.exchange.request.credential)

    def _same_agent(self, branch: Branch) -> bool:
        def tools(layers: Sequence[BlockFingerprint]) -> list[str]:
            return [layer.name for layer in layers if layer.kind is Kind.TOOL]

        system = (layer for layer in branch.client if layer.section == "system")
        theirs = "\n".join(self.traces.text(self.session, layer.digest) or "" for layer in system)
        mine = "\n".join(block.text for block in self.exchange.prompt.system)
        return landmarks.same_agent(tools(branch.client), theirs, tools(self.anchors.layers), mine)

    def compare(self) -> None:
        event, branch, layers = self.event, self.match.branch, self.client.layers
        event.relation = self.match.relation
        if branch is None:
            opening = "\n".join(block.text for block in self.analysis.opening)
            self.detail = Detail(environment=describe_environment(opening))
            event.static_prefix_held = True if self.session.get(ANCHORS, self.anchors.head) else None
            return
        event.compared_with = branch.event
        before = branch.client
        event.static_prefix_held = same_layers(before[: static_length(before)], layers[: static_length(layers)])
        event.changed_tags = landmarks.changed_tags(branch.tags, self.analysis.tags)
        if change := self._change_from("tools"):
            event.divergence, self.detail = change.found, Detail(change.excerpt)

    def _change_from(self, section: str) -> Change | None:
        """Return the client's first divergence in `section` or after it."""
        if section not in self._changes:
            self._changes[section] = self._find_change(section)
        return self._changes[section]

    def _find_change(self, section: str) -> Change | None:
        branch, continues = self.match.branch, self.match.relation is Relation.CONTINUES
        if branch is None or not (continues or self.match.relation is Relation.DIVERGES):
            return None
        split = split_from(branch.client, self.client.layers, section)
        if split is None or (continues and split.found.section == "messages"):
            return None
        if split.new.origin < 0:
            return Change(split.found)
        if split.found.section == "messages" and reminders.lost_tail(messages_of(branch.client), self.anchors.messages):
            split = reminders.at_reminder(split)
        return self.traces.locate(self.session, split, self.exchange.prompt.blocks[split.new.origin])

    def _blame_from(self, section: str) -> Change | None:
        """Return the client's first change from `section` on, passing over drift that alone would be repaired."""
        change, branch, exchange = self._change_from(section), self.match.branch, self.exchange
        repairs = exchange.settings[repair.RepairOptions].repair and exchange.match.inherited
        if not (change and branch and repairs) or change.found.section == "messages":
            return change

        def text_of(layer: BlockFingerprint) -> str:
            return own.get(layer.digest) or self.traces.text(self.session, layer.digest) or ""

        own = {block.digest: block.text for block in exchange.prompt.blocks if block.static}
        return first_unrepaired(change.found.section, branch.client, self.client.layers, text_of) or change

    def _keep_excerpt(self, place: Break) -> None:
        change = self._blame_from(place.section)
        if change and change.found == place != self.event.divergence:
            self.detail = structs.replace(self.detail, miss_excerpt=change.excerpt)

    def settle(self, counted: Counted | None, find: FindModel) -> dict[bytes, Any]:
        """Work out the bill and the miss of a request that the provider took, and return the records for the next."""
        exchange, event, branch, at = self.exchange, self.event, self.match.branch, self.exchange.request.at
        settings = {name: digest(value)[:8] for name, value in exchange.prompt.settings.items()}
        changes = changed_settings(branch.model, branch.settings, exchange.model.name, settings) if branch else []
        changed = self.exchange.changed or bool(branch and branch.rewritten)
        overlap = self.one_shot.overlap if self.one_shot else None
        place = overlap.change.found if overlap else event.divergence
        account = Account.of(
            *(self.client, self.sent, overlap.entries if overlap else branch, self.reply.usage, at),
            changed=changed,
            counted=counted,
            offset=(place.offset or 0) if place else 0,
            switched_to=branch.parked.get(cache_key(exchange.model.name, settings), Parked())
            if branch and changes
            else None,
            head_is_shared=self._head_is_shared,
        )
        event.bill = account.bill(exchange.model, at, find)
        if self.exchange.role is Role.SIDE:
            return {}
        event.rereads, event.holdout = rereads.charges(exchange, event.bill), rereads.holdout_of(exchange)
        mine, model = (
            self._as_branch(account, event.bill, settings, changed, counted),
            exchange.model.at_tiers(event.usage.tiers),
        )
        event.tools = tool_use(account, model, exchange.prompt, self.reply, mine.renamed_tools)
        event.cache_expires = mine.sent_warmth.expires or None
        if branch:
            event.miss = explain(self._comparison(branch, mine, account, changes), model, at)
        if event.miss and event.miss.place:
            self._keep_excerpt(event.miss.place)
        if overlap:
            self._explain_one_shot(overlap, account, model)
        if exchange.is_renewable:
            habits.learn(self.session, exchange, event, account, branch, mine.sent_warmth.mover)
        self.stored_as = mine.key
        self.cache = mine.sent_warmth
        self.tokens = mine.reported or mine.context or 0
        return self._records(mine)

    def _explain_one_shot(self, overlap: Overlap, account: Account, model: Model) -> None:
        if miss := overlap.explain(account, model):
            self.event.miss, self.event.compared_with, self.compared = miss, overlap.branch.event, overlap.branch
            self.detail = structs.replace(self.detail, miss_excerpt=overlap.change.excerpt)

    def _head_is_shared(self) -> bool:
        """Return whether a warm-up or another conversation is known to keep this request's head in the cache."""
        exchange, now = self.exchange, self.exchange.request.at
        warmed = self.session.get(WARMED, warm_up_key(exchange.prompt, exchange.model))
        if warmed is not None and now - warmed <= exchange.model.cache.seconds():
            return True
        latest = self.session.get(BRANCHES, self.session.get(ANCHORS, self.anchors.head) or b"")
        return latest is not None and now <= latest.sent_warmth.expires

    @property
    def _has_other_caller(self) -> bool:
        return self.match.branch is not None and self.match.branch.caller not in (b"", self.exchange.request.caller)

    @property
    def _repaired(self) -> bool:
        return self.exchange.turn is not None and repair.STEP.name in self.exchange.turn.tried

    @property
    def _drops_reminder(self) -> bool:
        branch, change = self.match.branch, self._change_from("messages")
        if branch is None or change is None:
            return False
        return reminders.is_reminder(messages_of(branch.client), self.anchors.messages, change.found)

    def _holds_all_of(self, branch: Branch) -> bool:
        return self.anchors.shared_with(branch)[1] == len(messages_of(branch.client))

    def _succeeds(self, branch: Branch) -> bool:
        """Return whether this request can take the branch's place. Under another head it may be another agent's."""
        change = self._change_from("tools")
        keeps_head = change is None or change.only_clock or change.found.section == "messages" or self._repaired
        return keeps_head and (self._holds_all_of(branch) or self._drops_reminder)

    def _as_branch(
        self, account: Account, bill: Bill, settings: dict[str, bytes], changed: bool, counted: Counted | None
    ) -> Branch:
        event, earlier, model = self.event, self.match.branch, self.exchange.model.name
        key = earlier.key if earlier and self._succeeds(earlier) else event.id.encode()
        missed = account.missed_prediction and not self._has_other_caller
        client_cache, cache = account.warmths_after(model, bill, missed=missed)
        held_tools = earlier.renamed_tools if earlier and self.exchange.match.resumed else {}
        mover = habits.mover_after(self.exchange, event, self.reply, earlier)
        return Branch(
            key=key,
            conversation=event.conversation,
            event=event.id,
            at=self.exchange.request.at,
            model=model,
            settings=settings,
            client=list(self.client.layers),
            sent=list(self.sent.layers),
            client_warmth=client_cache,
            sent_warmth=structs.replace(cache, branch=key, mover=mover),
            reported=None if any(block.hidden for block in self.exchange.prompt.blocks[-1:]) else self.reply.usage.size,
            billing_line=digest(*(block.text for block in self.analysis.opening if block.hidden)),
            tags=self.analysis.tags,
            rewritten=changed,
            epochs=len(self.exchange.forms.epochs),
            counted=counted.cacheable if counted else None,
            context=account.context,
            caller=self.exchange.request.caller,
            parked=earlier.parked_beside(cache_key(model, settings), event.time) if earlier else {},
            renamed_tools=held_tools | renamed_tools(self.exchange.prompt),
        )

    def _comparison(self, branch: Branch, mine: Branch, account: Account, settings: list[str]) -> Comparison:
        relation, host = self.match.relation, self.exchange.model.host
        return Comparison(
            branch,
            account,
            self._blame_from,
            settings,
            forks=relation is Relation.FORK or (relation is Relation.CONTINUES and not self._holds_all_of(branch)),
            summarised=self.match.summarised,
            repaired=self._repaired,
            other_epochs=mine.epochs != branch.epochs,
            billing_line_changed=mine.billing_line != branch.billing_line and not host.strips_billing_line,
            other_caller=self._has_other_caller,
            repeats=relation is not Relation.CONTINUES and mine.client[-1].turn <= branch.client[-1].turn,
            drops_reminder=self._drops_reminder,
        )

    def _records(self, mine: Branch) -> dict[bytes, Any]:
        exchange, reply, earlier = self.exchange, self.reply, self.match.branch
        blocks, shared = exchange.prompt.blocks, self.anchors.shared_with(earlier)[0] if earlier else 0
        known = {layer.digest for layer in earlier.client[shared:]} if earlier else set()
        new = (
            blocks[layer.origin] for layer in mine.client[shared:] if layer.origin >= 0 and layer.digest not in known
        )
        stored = (
            self.traces.remember(self.session, new) | branch_records(mine, earlier) | self.anchors.records(mine.key)
        )
        if self.one_shot:
            stored |= self.one_shot.records(mine.key)
        if self.exchange.turn:
            stored |= CACHE_STATES.record(exchange.match.key, mine.sent_warmth)
        if self.detail != Detail():
            stored |= DETAILS.record(self.event.id.encode(), self.detail)
        if reply.id and exchange.wire.stores_responses(exchange.prompt.body):
            lengths = deltas.held_length(mine.client), deltas.held_length(mine.sent)
            answer = layers_of(reply.blocks, exchange.context.estimator.measure)
            stored |= STORED_RESPONSES.record(self._response_key(reply.id), StoredResponse(mine.key, *lengths, answer))
        return stored
