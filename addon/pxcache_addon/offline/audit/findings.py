"""An audit's results: the recorded figures, each profile's bill, and what a reader must know to trust them."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

from pxcache_addon.offline.audit.misses import ADVICE
from pxcache_addon.offline.audit.recorded import GROUPINGS, Missed, Recorded, Spend
from pxcache_addon.offline.audit.sampling import Pick
from pxcache_addon.offline.audit.what_if import Change
from pxcache_addon.reporting.summary import counted, percent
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


class Bill(NamedTuple):
    """The whole bill under one profile, output included."""

    usd: float
    saved_usd: float
    saved_share: float
    renewals_usd: float  # which `usd` includes
    rereads_usd: float  # which it does not
    usd_with_rereads: float

    @classmethod
    def of(cls, recorded_usd: float, change: Change) -> "Bill":
        saved = round(change.saved_usd, 9) + 0.0  # so that no change reads as 0, with no sign
        usd, share = recorded_usd - saved, saved / recorded_usd if recorded_usd else 0
        return cls(usd, saved, share, change.renewals_usd, change.rereads_usd, usd + change.rereads_usd)


@dataclass(frozen=True)
class Findings:
    recorded: Recorded
    subscription: bool  # for some or all of it
    picks: list[Pick]
    changes: dict[str, Change]  # by profile

    @property
    def bills(self) -> dict[str, Bill]:
        """Return each simulated profile's bill, or nothing if no request has a price."""
        usd = self.recorded.total.usd
        return {} if usd is None else {name: Bill.of(usd, change) for name, change in self.changes.items()}

    @property
    def simulated(self) -> int:
        return max((change.requests for change in self.changes.values()), default=0)

    @property
    def is_sampled(self) -> bool:
        return 0 < self.simulated < sum(share.requests for share in self.recorded.shares if share.input_usd)

    @property
    def remarks(self) -> list[str]:
        total, remarks = self.recorded.total, [_ON_A_SUBSCRIPTION if self.subscription else _ON_A_KEY]
        if total.unpriced:
            names = ", ".join(name for name, spend in self.recorded.by("model").items() if spend.unpriced)
            remarks.append(f"The dollars leave out {counted(total.unpriced, 'request')} with no known price ({names}).")
        if self.is_sampled:
            remarks.append(
                f"The profiles' bills come from a sample: {counted(self.simulated, 'request')} "
                f"({percent(self.simulated / total.requests)}) in {counted(len(self.picks), 'log')}. "
                "They can be off by a tenth of the input bill; a larger --sample is closer, and slower."
            )
        if left_out := max((change.left_out for change in self.changes.values()), default=0):
            remarks.append(f"{counted(left_out, 'request')} could not be rebuilt, and saved nothing.")
        return remarks + [_ESTIMATES] * bool(self.picks)

    def as_json(self) -> Json:
        recorded = self.recorded
        causes = {cause: lost.as_json() | {"advice": ADVICE[cause]} for cause, lost in recorded.causes.items()}
        return {
            "recorded": _spend(recorded.total),
            **{f"by_{by}": {name: _spend(spend) for name, spend in recorded.by(by).items()} for by in GROUPINGS},
            "misses": recorded.lost.as_json() | {"by_cause": causes, "dearest": list(map(_miss, recorded.dearest))},
            "profiles": {name: bill._asdict() for name, bill in self.bills.items()},
            "simulated": {"requests": self.simulated, "logs": len(self.picks), "sampled": self.is_sampled},
            "logs": len(recorded.shares),
            "subscription": self.subscription,
            "remarks": self.remarks,
            "problems": recorded.problems,
        }


def _spend(spend: Spend) -> Json:
    return asdict(spend) | {"usd": spend.usd, "hit_rate": spend.hit_rate}


def _miss(missed: Missed) -> Json:
    loss, at, project, model, place = missed
    where = {"time": at, "project": project, "model": model, "place": place}
    return {"cause": loss.cause, "detail": loss.detail, "tokens": loss.tokens, "usd": loss.usd} | where
