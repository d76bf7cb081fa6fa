"""Adds up the replies of all logs as events, and counts each once however often it was copied."""

import heapq
import math
import sys
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pxcache_addon.offline.audit.advice import Advice, advice_for
from pxcache_addon.offline.audit.heads import HeadSizes
from pxcache_addon.offline.audit.scanning import BilledReply, Scan
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.reporting.figures import Amount, Figures, dearest_first, figures_of, local_day
from pxcache_addon.reporting.numbers import counted, percent
from pxcache_core.diagnostics.causes import Certainty

GROUPINGS = ("day", "project", "model", "agent", "session")

_MOST_MISSES = 10
_UNREAD_SUBAGENTS = "what sub-agents spent is left out, because their own logs are not among those that were read"


@dataclass
class Share:
    """One log's part of the bill."""

    log: Log
    agent: str
    conversation: str
    requests: int = 0
    input_usd: float = 0.0
    lost_usd: float = 0.0
    # The keys of its replies that an earlier log holds, or that lie outside the period.
    uncounted: set[int] = field(default_factory=set)


class Session(NamedTuple):
    """Where a session began. Its sub-agents' requests belong to it."""

    agent: str
    project: str


@dataclass
class Loss:
    """What the misses of one cause cost the users of those agents for which the advice is the same."""

    cause: str
    advice: Advice
    agents: list[str] = field(default_factory=list)
    by_certainty: dict[str, Amount] = field(default_factory=lambda: defaultdict(Amount))

    @property
    def amount(self) -> Amount:
        return sum(self.by_certainty.values(), Amount())

    @property
    def sureness(self) -> str:
        """How sure the cause is, as in "certain" or "80% certain, 20% likely". The shares are of the lost tokens."""
        if len(self.by_certainty) == 1:
            return next(iter(self.by_certainty))
        whole = self.amount.tokens
        parts = dearest_first(self.by_certainty).items()
        return ", ".join(f"{percent(part.tokens / whole)} {certainty}" for certainty, part in parts)


class LoggedSpending:
    """The sums of the replies from `since` and before `until` in all logs."""

    def __init__(self, since: float = -math.inf, until: float = math.inf) -> None:
        self.problems: list[str] = []
        self.shares: list[Share] = []
        self.subscriptions: set[str] = set()  # the conversations that a subscription paid for
        self.sessions: dict[str, Session] = {}
        self.outside_period = 0  # replies
        self.is_on_bedrock = False  # for some or all of it
        self._since = since
        self._until = until
        self._sums: dict[tuple[str, ...], Figures] = defaultdict(Figures)  # by all of `GROUPINGS`
        self._groups: dict[str, dict[str, Figures]] = {}  # those that were worked out since the last log
        self._lost: dict[tuple[str, str, Certainty], Amount] = defaultdict(Amount)  # by cause, agent and certainty
        self._heads = HeadSizes()
        self._outputs: dict[int, int] = {}  # the output tokens of every reply so far, by key
        self._dearest: list[tuple[tuple[float, int, int], Log, BilledReply]] = []  # a heap of misses

    def add_all(self, scans: Sequence[Scan]) -> None:
        """Add up logs that are ordered oldest first. A fork comes after all that it may have copied replies from."""
        for scan in sorted(scans, key=lambda scan: scan.ties.forked_at):
            self._add(scan)
        logged = {subagent for scan in scans for subagent in scan.ties.subagents}
        counted_logs = {share.log for share in self.shares}
        unread = [scan.log for scan in scans if scan.ties.reported_subagents - logged and scan.log in counted_logs]
        if unread:
            others = f" and {counted(len(unread) - 1, 'other log')}" if len(unread) > 1 else ""
            self.problems.append(f"{min(unread)}{others}: {_UNREAD_SUBAGENTS}")

    def _add(self, scan: Scan) -> None:
        share = Share(scan.log, scan.agent, scan.conversation)
        own_keys = array("Q")
        log_name = str(scan.log)
        for reply in scan.replies(self._heads):
            counted_output = self._outputs.get(reply.key)
            if not self._since <= reply.at < self._until:
                self._leave_out(share, reply)
                continue
            if counted_output is None:
                own_keys.append(reply.key)
                self._add_to_share(share, reply)
                figures = figures_of(reply.as_event())
            else:
                share.uncounted.add(reply.key)
                if reply.output <= counted_output:
                    continue
                figures = _further_output(reply, counted_output)
            self._outputs[reply.key] = reply.output
            session = reply.session or log_name
            if session not in self.sessions:
                self.sessions[session] = Session(scan.agent, reply.project)
            self._sums[local_day(reply.at), reply.project, reply.model, scan.agent, session] += figures
        share.uncounted.difference_update(own_keys)
        self._groups.clear()
        if share.requests:
            self.shares.append(share)
            self.is_on_bedrock |= scan.is_on_bedrock
        if scan.problem:
            self.problems.append(scan.problem)
        if scan.subscription:
            self.subscriptions.add(scan.conversation)

    def _leave_out(self, share: Share, reply: BilledReply) -> None:
        share.uncounted.add(reply.key)
        if reply.key not in self._outputs:
            self.outside_period += 1
            self._outputs[reply.key] = sys.maxsize  # so that a copy with a later time adds nothing either

    def _add_to_share(self, share: Share, reply: BilledReply) -> None:
        share.requests += 1
        share.input_usd += reply.input_usd or 0
        miss = reply.miss
        if miss:
            lost_usd = miss.lost_usd or 0.0
            share.lost_usd += lost_usd
            self._lost[miss.cause, share.agent, miss.certainty] += Amount.of(miss.lost_tokens, miss.lost_usd)
            heapq.heappush(self._dearest, ((lost_usd, miss.lost_tokens, reply.key), share.log, reply))
            if len(self._dearest) > _MOST_MISSES:
                heapq.heappop(self._dearest)

    @property
    def total(self) -> Figures:
        return sum(self.by("agent").values(), Figures())

    @property
    def span(self) -> str:
        """The days of the first and the last reply, in words."""
        days = list(self.by("day"))
        if len(days) == 1:
            return f"on {days[0]}"
        return f"from {days[-1]} to {days[0]}"

    def by(self, grouping: str) -> dict[str, Figures]:
        """Return the sums by one of `GROUPINGS`: days newest first, the others dearest first."""
        if grouping not in self._groups:
            self._groups[grouping] = self._grouped(grouping)
        return self._groups[grouping]

    def _grouped(self, grouping: str) -> dict[str, Figures]:
        groups: dict[str, Figures] = defaultdict(Figures)
        for names, figures in self._sums.items():
            groups[names[GROUPINGS.index(grouping)]] += figures
        if grouping == "day":
            return dict(sorted(groups.items(), reverse=True))
        return dict(sorted(groups.items(), key=lambda group: whole_bill(group[1]).rank, reverse=True))

    @property
    def losses(self) -> list[Loss]:
        """What misses cost by cause and advice, dearest first."""
        losses: dict[tuple[str, Advice], Loss] = {}
        for (cause, agent, certainty), amount in self._lost.items():
            advice = advice_for(cause, agent)
            loss = losses.setdefault((cause, advice), Loss(str(cause), advice))
            loss.by_certainty[str(certainty)] += amount
            if agent not in loss.agents:
                loss.agents.append(agent)
        return sorted(losses.values(), key=lambda loss: loss.amount.rank, reverse=True)

    @property
    def dearest_misses(self) -> list[tuple[Log, BilledReply]]:
        return [(log, reply) for _, log, reply in sorted(self._dearest, reverse=True)]


def whole_bill(figures: Figures) -> Amount:
    """Return the tokens and dollars of input and output together."""
    tokens = figures.input_tokens + figures.output.tokens
    return Amount(figures.requests, tokens, figures.whole_bill_usd, figures.billed.unpriced)


def _further_output(reply: BilledReply, counted: int) -> Figures:
    """Return a reply's output beyond that of an earlier copy, which was made while the reply was still coming."""
    usd = (reply.output_usd or 0) * (1 - counted / reply.output)
    return Figures(output=Amount(0, reply.output - counted, usd))
