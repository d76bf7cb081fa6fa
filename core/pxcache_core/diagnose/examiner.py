"""Turns a finished exchange into an event, and remembers it for comparing with the next."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Struct, structs

from pxcache_core.cache.model import WARMTHS, Shape
from pxcache_core.diagnose import branches, landmarks
from pxcache_core.diagnose.billing import Account, Counted
from pxcache_core.diagnose.branches import Anchors, Branch, Ending, Kinship, Relation
from pxcache_core.diagnose.causes import Evidence, explain
from pxcache_core.diagnose.describe import describe, prefixes
from pxcache_core.diagnose.diff import Excerpt, changed_settings, first_break
from pxcache_core.diagnose.event import Event
from pxcache_core.diagnose.traces import Traces
from pxcache_core.environment import Environment, describe_environment
from pxcache_core.layers import Layer, layers_of, shared_length, static_length
from pxcache_core.ledger.chain import digest
from pxcache_core.ledger.session import Table
from pxcache_core.pipeline.prepare import Exchange, Role
from pxcache_core.prompt import Block, Kind
from pxcache_core.usage import Reply


class Detail(Struct, frozen=True, omit_defaults=True):
    """What a report shows only on request, because it is prompt text. It is kept in the ledger, not in the log."""

    excerpt: Excerpt | None = None
    environment: Environment = Environment()


DETAILS = Table(b"d", Detail, mutable=True)  # by event id


@dataclass(frozen=True)
class Findings:
    event: Event
    detail: Detail
    earlier: Sequence[Layer]  # of the request that it was compared with, as the client sent that
    layers: Sequence[Layer]
    branch: bytes  # where it is remembered, if it was answered


class Examiner:
    def __init__(self) -> None:
        self._traces = Traces()

    def examine(self, exchange: Exchange, reply: Reply, event: Event, counted: Counted | None) -> Findings:
        """Fill in `event`, which says so far only how the exchange ended."""
        case = _Case(exchange, reply, event, self._traces)
        if exchange.role is not Role.COUNT:
            case.compare()
            if event.outcome == "ok" or reply.usage.input is not None:
                case.settle(counted)
        return Findings(
            event, case.detail, case.kin.branch.client if case.kin.branch else [], case.client.layers, case.stored_as
        )


class _Case:
    def __init__(self, exchange: Exchange, reply: Reply, event: Event, traces: Traces) -> None:
        self.exchange, self.job, self.reply, self.event, self.traces = exchange, exchange.job, reply, event, traces
        job, prompt = self.job, self.job.prompt
        self.own = self._layers(prompt.blocks)
        client, sent = self.own, self._layers(exchange.rewrite.blocks) if exchange.changed else self.own
        self.kin = Kinship(Relation.CONTINUES if prompt.continues else Relation.NEW)
        ending = job.session.get(branches.ENDINGS, prompt.continues.encode()) if prompt.continues else None
        if ending and (branch := job.session.get(branches.BRANCHES, ending.branch)):
            self.kin = Kinship(Relation.CONTINUES, branch)
            client = _continued(branch.client[: ending.client_length], ending, client)
            sent = _continued(branch.sent[: ending.sent_length], ending, sent)
        marker = prompt.marker.lifetime if prompt.marker else None
        self.client, self.sent = Shape(client, job.model.cache, marker), Shape(sent, job.model.cache, marker)
        self.anchors = Anchors(client)
        self.opening = landmarks.opening(prompt.blocks)
        self.tags = landmarks.tagged_blocks(prompt.system)
        self.detail, self.only_clock = Detail(), False
        self.stored_as = b""
        describe(event, exchange, self.own)
        event.client = prefixes(client, self.client.prefixes, prompt.blocks, len(job.request.body))
        event.sent = prefixes(sent, self.sent.prefixes, exchange.rewrite.blocks, len(exchange.body))
        event.instructions_sha256 = landmarks.instructions_hash(self.opening)
        event.first_message_sha256 = landmarks.first_message_hash(self.opening)
        event.unknown_tags = landmarks.unknown_tags(self.tags)
        event.turn = prompt.blocks[-1].turn + 1 if prompt.blocks else 0

    def _layers(self, blocks: Sequence[Block]) -> list[Layer]:
        return layers_of(blocks, self.job.estimator.blocks(blocks))

    def compare(self) -> None:
        job, event, layers = self.job, self.event, self.client.layers
        if not job.prompt.continues and self.anchors.messages:
            summary = branches.holds_summary([block.text for block in self.opening if block.kind is Kind.TEXT])
            self.kin = branches.find_kin(job.session, self.anchors, job.request.at, has_summary=summary)
        branch = self.kin.branch
        event.conversation = branch.conversation if branch else event.id
        if self.exchange.role is Role.SIDE:
            return
        event.relation = self.kin.relation
        if branch is None:
            self.detail = Detail(environment=describe_environment("\n".join(block.text for block in self.opening)))
            event.static_prefix_held = True if job.session.get(branches.ANCHORS, self.anchors.head) else None
            return
        event.compared_with = branch.event
        static = static_length(layers)
        event.static_prefix_held = static == static_length(branch.client) <= shared_length(branch.client, layers)
        event.changed_tags = [tag for tag, value in self.tags.items() if branch.tags.get(tag, value) != value]
        found = first_break(branch.client, layers)
        if (
            found is None
            or self.kin.relation is Relation.FORK
            or (job.prompt.continues and found.section == "messages")
        ):
            return
        if found.offset is None and (origin := layers[found.layer].origin) >= 0:
            earlier = branch.client[found.layer].digest
            found, excerpt, self.only_clock = self.traces.locate(job.session, found, earlier, job.prompt.blocks[origin])
            self.detail = Detail(excerpt)
        event.divergence = found

    def settle(self, counted: Counted | None) -> None:
        """For a request that the provider took: the bill, the miss, and what the next request needs to know."""
        job, event, branch, at = self.job, self.event, self.kin.branch, self.job.request.at
        settings = {name: digest(value)[:8] for name, value in job.prompt.settings.items()}
        changes = changed_settings(branch.model, branch.settings, job.model.name, settings) if branch else []
        changed = self.exchange.changed or bool(branch and branch.rewritten)
        account = Account.of(
            self.client, self.sent, branch, self.reply.usage, at, voided=bool(changes), changed=changed, counted=counted
        )
        event.bill = account.bill(job.model, at)
        if self.exchange.role is Role.SIDE:
            return
        billing_line = digest(
            *(block.text for block in job.prompt.blocks if block.hidden and block.kind is Kind.SYSTEM)
        )
        nonce_counts = bool(branch and branch.billing_line != billing_line) and not job.model.host.strips_billing_line
        kin = Kinship(Relation.DIVERGES, branch, self.kin.summarised) if event.divergence else self.kin
        evidence = Evidence(
            kin, account, event.divergence, self.only_clock, changes, event.epoch is not None, nonce_counts
        )
        event.miss = explain(evidence, job.model, at)
        missed = account.missed_prediction
        rewritten = 2 * (self.reply.usage.written or 0) >= account.predicted - account.read
        sent_warmth = account.sent.warmth_after(job.model.name, missed=missed, rewritten=rewritten)
        event.cache_expires = sent_warmth.expires or None
        mine = Branch(
            key=branch.key if branch and self._carries_on(branch) else event.id.encode(),
            conversation=event.conversation,
            event=event.id,
            at=at,
            model=job.model.name,
            settings=settings,
            client=list(self.client.layers),
            sent=list(self.sent.layers),
            client_warmth=account.client.warmth_after(job.model.name, missed=missed),
            sent_warmth=sent_warmth,
            reported=self.reply.usage.input,
            billing_line=billing_line,
            tags=self.tags,
            rewritten=changed,
        )
        self._store(mine)

    def _carries_on(self, branch: Branch) -> bool:
        """Whether this request holds all of the branch's messages, and so can take its place."""
        theirs = branch.client[static_length(branch.client) :]
        return shared_length(theirs, self.anchors.messages) == len(theirs)

    def _store(self, mine: Branch) -> None:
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
            ending = Ending(mine.key, len(mine.client), len(mine.sent), self._layers(reply.blocks))
            stored |= branches.ENDINGS.record(reply.id.encode(), ending)
        job.session.put(job.thread.chain.scope(), stored)
        self.stored_as = mine.key


def _continued(earlier: Sequence[Layer], ending: Ending, own: Sequence[Layer]) -> list[Layer]:
    """All that the provider sees of a delta: its own head, the stored turns and their reply, then the new items.

    Stored layers have no block in this request, which an origin of -1 says.
    """
    head = [layer for layer in own if not layer.held]
    stored = [structs.replace(layer, origin=-1, marker=None) for layer in earlier if layer.held]
    first = max((layer.index + 1 for layer in stored if layer.turn >= 0), default=0)
    turn = max((layer.turn for layer in stored), default=-1) + 1
    reply = [structs.replace(layer, index=first + layer.index, turn=turn, origin=-1) for layer in ending.reply]
    first = reply[-1].index + 1 if reply else first
    new = [layer if layer.turn < 0 else structs.replace(layer, index=first + layer.index) for layer in own[len(head) :]]
    return [*head, *stored, *reply, *new]
