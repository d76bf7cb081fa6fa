"""An audit's results: the recorded figures, each profile's bill, and what a reader must know to trust them."""

from dataclasses import dataclass
from typing import NamedTuple

from pxcache_addon.offline.audit.advice import advice_for
from pxcache_addon.offline.audit.scanning import BilledReply
from pxcache_addon.offline.audit.spending import GROUPINGS, LoggedSpending
from pxcache_addon.offline.audit.what_if import BillChange, Pick
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.reporting.figures import Figures, dearest_first
from pxcache_addon.reporting.numbers import counted, percent
from pxcache_core.prompt.jsonio import Json

_ON_A_SUBSCRIPTION = (
    "A subscription paid for some or all of this. Dollars are list prices, and not what you were charged; "
    "pxcache renews no cache on a subscription."
)
_ON_A_KEY = "Dollars are list prices. If a subscription paid for this, add --subscription."
_ESTIMATES = (
    "The profiles' bills are estimates: no model ran. Re-reads suppose that the agent fetches again all that it "
    "quotes and pxcache had hidden, and redoes a fifth of the dropped thinking."
)


class ProfileBill(NamedTuple):
    """The whole bill under one profile, output included."""

    usd: float
    saved_usd: float
    saved_share: float
    renewals_usd: float  # included in `usd`
    rereads_usd: float  # not included in `usd`
    usd_with_rereads: float

    @classmethod
    def of(cls, recorded_usd: float, change: BillChange) -> "ProfileBill":
        saved = round(change.saved_usd, 9) + 0.0  # so that no change reads as 0, with no sign
        usd = recorded_usd - saved
        share = saved / recorded_usd if recorded_usd else 0
        return cls(usd, saved, share, change.renewals_usd, change.extra_steps_usd, usd + change.extra_steps_usd)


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
                "They can be off by a tenth of the input bill; a larger --sample is closer, and slower."
            )
        left_out = max((change.left_out for change in self.changes.values()), default=0)
        if left_out:
            remarks.append(f"{counted(left_out, 'request')} could not be rebuilt, and saved nothing.")
        if self.picks:
            remarks.append(_ESTIMATES)
        return remarks

    def as_json(self) -> Json:
        spending = self.spending
        total = spending.total
        by_cause = {
            cause: lost.as_json() | {"advice": advice_for(cause, "").text}
            for cause, lost in dearest_first(total.causes).items()
        }
        dearest = [_miss_as_json(log, reply) for log, reply in spending.dearest_misses]
        groups = {
            f"by_{grouping}": {name: _sums_as_json(figures) for name, figures in spending.by(grouping).items()}
            for grouping in GROUPINGS
        }
        return {
            "recorded": _sums_as_json(total),
            **groups,
            "misses": total.lost.as_json() | {"by_cause": by_cause, "dearest": dearest},
            "profiles": {name: bill._asdict() for name, bill in self.bills.items()},
            "simulated": {"requests": self.simulated, "logs": len(self.picks), "sampled": self.is_sampled},
            "logs": len(spending.shares),
            "subscription": self.subscription,
            "remarks": self.remarks,
            "problems": spending.problems,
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
        "model": reply.model,
        "place": f"{log}:{reply.line}",
    }
