"""An audit's results: the recorded figures, each profile's bill, and what a reader must know to trust them."""

from dataclasses import astuple, dataclass
from operator import add
from typing import NamedTuple

from pxcache_addon.offline.audit.opening import DEFAULT_PROFILE, Opening, opening_of
from pxcache_addon.offline.audit.sampling import Pick
from pxcache_addon.offline.audit.scanning import BilledReply
from pxcache_addon.offline.audit.spending import GROUPINGS, LoggedSpending, Loss
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.reporting.figures import Figures, dearest_first
from pxcache_addon.reporting.numbers import counted, percent
from pxcache_core.prompt.jsonio import Json

_ON_A_SUBSCRIPTION = (
    "A subscription paid for some or all of this. Dollars are list prices, and not what you were charged; "
    "pxcache renews no cache on a subscription."
)
_ON_A_KEY = "Dollars are list prices. If a subscription paid for this, add --subscription."
_ON_BEDROCK = (
    "Requests to Bedrock that are signed with AWS keys get no renewals, "
    "and their saving needs `--set pxcache_aws_resign=true`."
)
_ESTIMATES = "The profiles' bills are estimates: no model ran, so an effect on the answers is not counted."


@dataclass(frozen=True)
class BillChange:
    """What a profile does to the bill, in dollars."""

    saved_usd: float = 0.0  # net of the renewals
    renewals_usd: float = 0.0
    extra_steps_usd: float = 0.0  # what the agent is likely to spend because text was hidden
    requests: int = 0  # from which these figures are scaled
    left_out: int = 0  # those of them that could not be rebuilt, and are taken to cost what they did

    def __add__(self, other: "BillChange") -> "BillChange":
        return BillChange(*map(add, astuple(self), astuple(other)))


class ProfileBill(NamedTuple):
    """The whole bill under one profile, output included."""

    usd: float
    saved_usd: float
    saved_share: float
    renewals_usd: float  # included in `usd`
    rereads_usd: float  # the cost of the agent's extra steps, which is not included in `usd`
    usd_with_rereads: float
    saved_after_rereads_usd: float

    @classmethod
    def of(cls, recorded_usd: float, change: BillChange) -> "ProfileBill":
        saved = round(change.saved_usd, 9) + 0.0  # so that no change reads as 0, with no sign
        usd = recorded_usd - saved
        share = saved / recorded_usd if recorded_usd else 0
        return cls(
            usd=usd,
            saved_usd=saved,
            saved_share=share,
            renewals_usd=change.renewals_usd,
            rereads_usd=change.extra_steps_usd,
            usd_with_rereads=usd + change.extra_steps_usd,
            saved_after_rereads_usd=saved - change.extra_steps_usd,
        )


@dataclass(frozen=True)
class Findings:
    spending: LoggedSpending
    subscription: bool  # for some or all of it
    picks: list[Pick]
    changes: dict[str, BillChange]  # by profile

    @property
    def bills(self) -> dict[str, ProfileBill]:
        """Each simulated profile's bill, or none if no request has a price."""
        usd = self.spending.total.whole_bill_usd
        if usd is None:
            return {}
        return {name: ProfileBill.of(usd, change) for name, change in self.changes.items()}

    @property
    def opening(self) -> Opening:
        """The audit's first sentences. There must be a request."""
        bill = self.bills.get(DEFAULT_PROFILE)
        return opening_of(self.spending, (bill.saved_after_rereads_usd, bill.saved_usd) if bill else None)

    @property
    def simulated(self) -> int:
        """The number of requests that were simulated."""
        return max((change.requests for change in self.changes.values()), default=0)

    @property
    def is_sampled(self) -> bool:
        return 0 < self.simulated < sum(share.requests for share in self.spending.shares if share.input_usd)

    @property
    def remarks(self) -> list[str]:
        total = self.spending.total
        remarks = [_ON_A_SUBSCRIPTION if self.subscription else _ON_A_KEY]
        if total.billed.unpriced:
            names = ", ".join(name for name, figures in self.spending.by("model").items() if figures.billed.unpriced)
            requests = counted(total.billed.unpriced, "request")
            remarks.append(f"The dollars leave out {requests} with no known price ({names}).")
        if self.is_sampled:
            remarks.append(
                f"The profiles' bills come from a sample: {counted(self.simulated, 'request')} "
                f"({percent(self.simulated / total.requests)}) in {counted(len(self.picks), 'log')}. "
                "They can be off by 5% of the input bill; a larger --sample is closer, and slower."
            )
        left_out = max((change.left_out for change in self.changes.values()), default=0)
        if left_out:
            remarks.append(f"{counted(left_out, 'request')} could not be rebuilt, and saved nothing.")
        if self.picks and self.spending.is_on_bedrock:
            remarks.append(_ON_BEDROCK)
        if self.picks:
            remarks.append(_ESTIMATES)
        return remarks

    def as_json(self) -> Json:
        spending = self.spending
        total = spending.total
        losses = spending.losses
        by_cause = {
            cause: lost.as_json() | {"advice": next(loss.advice.text for loss in losses if loss.cause == cause)}
            for cause, lost in dearest_first(total.causes).items()
        }
        dearest = [_miss_as_json(log, reply) for log, reply in spending.dearest_misses]
        groups = {f"by_{grouping}": groups_as_json(spending, grouping) for grouping in GROUPINGS}
        misses = {"by_cause": by_cause, "by_advice": list(map(_loss_as_json, losses)), "dearest": dearest}
        return {
            "opening": self.opening._asdict() if spending.shares else None,
            "recorded": _sums_as_json(total),
            **groups,
            "misses": total.lost.as_json() | misses,
            "profiles": {name: bill._asdict() for name, bill in self.bills.items()},
            "simulated": {"requests": self.simulated, "logs": len(self.picks), "sampled": self.is_sampled},
            "logs": len(spending.shares),
            "subscription": self.subscription,
            "remarks": self.remarks,
            "problems": spending.problems,
        }


def groups_as_json(spending: LoggedSpending, grouping: str) -> dict[str, Json]:
    """Return the sums of each day, project, model, agent or session. A session also says where and when it was."""
    groups = {}
    for name, figures in spending.by(grouping).items():
        groups[name] = _sums_as_json(figures)
        if grouping == "session":
            groups[name] |= spending.sessions[name]._asdict() | {"first": figures.first, "last": figures.last}
    return groups


def _loss_as_json(loss: Loss) -> Json:
    return loss.amount.as_json() | {
        "cause": loss.cause,
        "agents": loss.agents,
        "advice": loss.advice.text,
        "can_change": loss.advice.can_change,
        "by_certainty": {certainty: part.as_json() for certainty, part in loss.by_certainty.items()},
    }


def _sums_as_json(figures: Figures) -> Json:
    return {
        "requests": figures.requests,
        "fresh": figures.fresh_tokens,
        "read": figures.read_tokens,
        "written": figures.written_tokens,
        "output": figures.output.tokens,
        "input_usd": figures.billed.usd or 0.0,
        "output_usd": figures.output.usd or 0.0,
        "lost_usd": figures.lost.usd or 0.0,
        "unpriced": figures.billed.unpriced,
        "usd": figures.whole_bill_usd,
        "hit_rate": figures.hit_rate,
    }


def _miss_as_json(log: Log, reply: BilledReply) -> Json:
    miss = reply.miss
    assert miss
    return {
        "cause": miss.cause,
        "detail": miss.detail,
        "certainty": miss.certainty,
        "tokens": miss.lost_tokens,
        "usd": miss.lost_usd,
        "time": reply.at,
        "project": reply.project,
        "session": reply.session,
        "model": reply.model,
        "place": f"{log}:{reply.line}",
    }
