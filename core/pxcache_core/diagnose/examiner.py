"""Turns a finished exchange into an event, and remembers it for comparing with the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct

from pxcache_core.cache.model import WARMTHS
from pxcache_core.diagnose import branches, deltas, landmarks
from pxcache_core.diagnose.billing import Account, Counted
from pxcache_core.diagnose.branches import Branch, Ending, Kinship, Relation
from pxcache_core.diagnose.causes import Evidence, explain
from pxcache_core.diagnose.diff import Excerpt, changed_settings, split_from
from pxcache_core.diagnose.ending import Ended, begin_event
from pxcache_core.diagnose.event import Event
from pxcache_core.diagnose.study import Studies
from pxcache_core.diagnose.traces import Change, Traces
from pxcache_core.environment import Environment, describe_environment
from pxcache_core.layers import Layer, layers_of, messages_of, same_layers, static_length
from pxcache_core.ledger.chain import digest
from pxcache_core.ledger.session import Table
from pxcache_core.pipeline.prepare import Exchange, Role
from pxcache_core.prompt import Kind
from pxcache_core.settings import Step
from pxcache_core.usage import Usage


class Detail(Struct, frozen=True, omit_defaults=True):
    """What a report shows only on request, because it is prompt text. It is kept in the ledger, not in the log."""

    excerpt: Excerpt | None = None
    environment: Environment = Environment()


DETAILS = Table(b"d", Detail, mutable=True)  # by event id
WARM_UPS = Table(b"u", bool, mutable=True)  # by the digest of the body


@dataclass(frozen=True)
class Findings:
    event: Event
    detail: Detail
    earlier: Sequence[Layer]  # of the request that it was compared with, as the client sent that
    layers: Sequence[Layer]
    branch: bytes  # where it is remembered, if it was answered


class Examiner:
    def __init__(self) -> None:
        self.studies, self._traces = Studies(), Traces()

    def examine(self, exchange: Exchange, ended: Ended, to_store: dict[bytes, Any]) -> Findings:
        """Adds to `to_store` what the next request will be compared with."""
        request = exchange.job.request
        if request.bypass and exchange.job.session.get(WARM_UPS, digest(request.body)):
            event = ended.complete(begin_event(exchange, "skipped"))
            event.skipped, event.usage, event.hit_rate = "a warm-up, which `pxcache warmup` logs itself", Usage(), None
            return Findings(event, Detail(), [], [], b"")
        case = _Case(exchange, ended, self.studies, self._traces)
        if exchange.role is Role.TURN:
            case.compare()
        if exchange.role is not Role.COUNT and ended.was_taken:
            to_store |= case.settle(ended.counted)
        earlier = case.kin.branch.client if case.kin.branch else []
        return Findings(case.event, case.detail, earlier, case.client.layers, case.stored_as)


class _Case:
    def __init__(self, exchange: Exchange, ended: Ended, studies: Studies, traces: Traces) -> None:
        study = self.study = studies.take(exchange)
        self.exchange, self.job, self.reply = exchange, exchange.job, ended.reply
        self.traces, self.detail, self.stored_as = traces, Detail(), b""
        self._changes: dict[str, Change | None] = {}
        job, outline = self.job, study.outline
        self.kin = Kinship(Relation.NEW)
        if outline is None:
            self.kin, client, sent = self._continue(*study.layers)
            outline = studies.outline(exchange, client, sent)
        self.client, self.sent, self.anchors = outline.client, outline.sent, outline.anchors
        if study.outline and self.anchors.messages and exchange.role is not Role.COUNT:
            self.kin = branches.find_kin(job.session, self.anchors, job.request.at, study.summary, self._same_agent)
        event = self.event = ended.complete(study.event)
        opens = exchange.role is Role.TURN and ended.was_taken
        event.conversation = self.kin.branch.conversation if self.kin.branch else event.id if opens else ""
        event.client, event.sent = outline.prefixes
        event.warnings = [*exchange.warnings, *event.warnings]

    def _continue(self, client: Sequence[Layer], sent: Sequence[Layer]) -> tuple[Kinship, list[Layer], list[Layer]]:
        session, response = self.job.session, self.job.prompt.continues
        ending = session.get(branches.ENDINGS, response.encode())
        if ending and (branch := session.get(branches.BRANCHES, ending.branch)):
            client = deltas.continued(branch.client, ending.client_length, ending.reply, client)
            sent = deltas.continued(branch.sent, ending.sent_length, ending.reply, sent)
            return Kinship(Relation.CONTINUES, branch), client, sent
        unseen = max((self.reply.usage.input or 0) - sum(layer.tokens for layer in sent), 0)
        client, sent = (deltas.after_unknown(response, unseen, layers) for layers in (client, sent))
        return Kinship(Relation.CONTINUES), client, sent

    def _same_agent(self, branch: Branch) -> bool:
        def tools(layers: Sequence[Layer]) -> list[str]:
            return [layer.name for layer in layers if layer.kind is Kind.TOOL]

        system = (layer for layer in branch.client if layer.section == "system")
        theirs = "\n".join(self.traces.text(self.job.session, layer.digest) or "" for layer in system)
        mine = "\n".join(block.text for block in self.job.prompt.system)
        return landmarks.same_agent(tools(branch.client), theirs, tools(self.anchors.layers), mine)

    def compare(self) -> None:
        event, branch, layers = self.event, self.kin.branch, self.client.layers
        event.relation = self.kin.relation
        if branch is None:
            opening = "\n".join(block.text for block in self.study.opening)
            self.detail = Detail(environment=describe_environment(opening))
            event.static_prefix_held = True if self.job.session.get(branches.ANCHORS, self.anchors.head) else None
            return
        event.compared_with = branch.event
        before = branch.client
        event.static_prefix_held = same_layers(before[: static_length(before)], layers[: static_length(layers)])
        event.changed_tags = landmarks.changed_tags(branch.tags, self.study.tags)
        if change := self._change_from("tools"):
            event.divergence, self.detail = change.found, Detail(change.excerpt)

    def _change_from(self, section: str) -> Change | None:
        """The client's first divergence in `section` or after it."""
        if section not in self._changes:
            self._changes[section] = self._find_change(section)
        return self._changes[section]

    def _find_change(self, section: str) -> Change | None:
        branch, continues = self.kin.branch, self.kin.relation is Relation.CONTINUES
        if branch is None or not (continues or self.kin.relation is Relation.DIVERGES):
            return None
        split = split_from(branch.client, self.client.layers, section)
        if split is None or (continues and split.found.section == "messages"):
            return None
        if split.new.origin < 0:
            return Change(split.found)
        return self.traces.locate(self.job.session, split, self.job.prompt.blocks[split.new.origin])

    def settle(self, counted: Counted | None) -> dict[bytes, Any]:
        """For a request that the provider took: the bill, the miss, and the records that the next request needs."""
        job, event, branch, at = self.job, self.event, self.kin.branch, self.job.request.at
        settings = {name: digest(value)[:8] for name, value in job.prompt.settings.items()}
        changes = changed_settings(branch.model, branch.settings, job.model.name, settings) if branch else []
        changed = self.exchange.changed or bool(branch and branch.rewritten)
        offset = event.divergence.offset or 0 if event.divergence else 0
        account = Account.of(
            *(self.client, self.sent, branch, self.reply.usage, at),
            voided=bool(changes),
            changed=changed,
            counted=counted,
            offset=offset,
        )
        event.bill = account.bill(job.model, at)
        if self.exchange.role is Role.SIDE:
            return {}
        mine = self._as_branch(account, settings, changed, counted)
        event.cache_expires = mine.sent_warmth.expires or None
        if branch:
            event.miss = explain(self._evidence(branch, mine, account, changes), job.model, at)
        self.stored_as = mine.key
        return self._records(mine)

    @property
    def _repaired(self) -> bool:
        return self.exchange.turn is not None and Step.REPAIR in self.exchange.turn.tried

    def _holds_all_of(self, branch: Branch) -> bool:
        return self.anchors.shared_with(branch)[1] == len(messages_of(branch.client))

    def _succeeds(self, branch: Branch) -> bool:
        """Whether this request can take the branch's place. Under another head it may be another agent's."""
        change = self._change_from("tools")
        return (change is None or change.only_clock or self._repaired) and self._holds_all_of(branch)

    def _as_branch(
        self, account: Account, settings: dict[str, bytes], changed: bool, counted: Counted | None
    ) -> Branch:
        event, earlier, model, missed = self.event, self.kin.branch, self.job.model.name, account.missed_prediction
        # A cache that does not report its writes is taken to have made them.
        written = None if self.job.model.cache.kind == "automatic" else self.reply.usage.written
        written_again = written is None or 2 * written >= account.predicted - account.read
        return Branch(
            key=earlier.key if earlier and self._succeeds(earlier) else event.id.encode(),
            conversation=event.conversation,
            event=event.id,
            at=self.job.request.at,
            model=model,
            settings=settings,
            client=list(self.client.layers),
            sent=list(self.sent.layers),
            client_warmth=account.client.warmth_after(model, missed=missed),
            sent_warmth=account.sent.warmth_after(model, missed=missed, rewritten=written_again, bill=self.event.bill),
            reported=self.reply.usage.input,
            billing_line=digest(*(block.text for block in self.study.opening if block.hidden)),
            tags=self.study.tags,
            rewritten=changed,
            epochs=len(self.exchange.rewrite.draft.forms.epochs),
            counted=counted.cacheable if counted else None,
        )

    def _evidence(self, branch: Branch, mine: Branch, account: Account, settings: list[str]) -> Evidence:
        relation, host = self.kin.relation, self.job.model.host
        return Evidence(
            branch,
            account,
            self._change_from,
            settings,
            forks=relation is Relation.FORK or (relation is Relation.CONTINUES and not self._holds_all_of(branch)),
            summarised=self.kin.summarised,
            repaired=self._repaired,
            other_epochs=mine.epochs != branch.epochs,
            billing_line_changed=mine.billing_line != branch.billing_line and not host.strips_billing_line,
        )

    def _records(self, mine: Branch) -> dict[bytes, Any]:
        job, reply = self.job, self.reply
        known = {layer.digest for layer in self.kin.branch.client} if self.kin.branch else set()
        stored: dict[bytes, Any] = self.traces.remember(
            b for b in job.prompt.blocks if b.digest not in known and not b.hidden
        )
        stored |= branches.BRANCHES.record(mine.key, mine) | self.anchors.records(mine.key)
        if self.exchange.turn:
            stored |= WARMTHS.record(job.thread.key, mine.sent_warmth)
        if self.detail != Detail():
            stored |= DETAILS.record(self.event.id.encode(), self.detail)
        if reply.id and job.route.wire.stores_responses(job.prompt.body):
            lengths = deltas.held_length(mine.client), deltas.held_length(mine.sent)
            answer = layers_of(reply.blocks, job.estimator.blocks(reply.blocks))
            stored |= branches.ENDINGS.record(reply.id.encode(), Ending(mine.key, *lengths, answer))
        return stored
