"""Sums over events: the net saving, the hit rate and the misses, in all and by conversation, model, day and cause."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import date

from pxcache_core.diagnostics.causes import Cause, Miss
from pxcache_core.diagnostics.event import Event
from pxcache_core.prompt.jsonio import Json

GROUPINGS = ("conversation", "model", "day")


@dataclass(frozen=True)
class Amount:
    """Tokens and money over some requests. `usd` leaves out the `unpriced` ones, and is None if they all are."""

    requests: int = 0
    tokens: int = 0
    usd: float | None = 0.0
    unpriced: int = 0

    @classmethod
    def of(cls, tokens: int, usd: float | None) -> "Amount":
        """Return the amount of one request."""
        return cls(1, tokens, usd, int(usd is None))

    @classmethod
    def summed(cls, requests: int, tokens: int, usd: float, unpriced: int) -> "Amount":
        """Return the amount that has these sums. Re-reads cost money on later requests too, which are not counted."""
        return cls(requests, tokens, None if unpriced == requests > 0 and not usd else usd, unpriced)

    def __add__(self, other: "Amount") -> "Amount":
        usd = (self.usd or 0.0) + (other.usd or 0.0)
        return self.summed(
            self.requests + other.requests, self.tokens + other.tokens, usd, self.unpriced + other.unpriced
        )

    @property
    def rank(self) -> tuple[float, int]:
        """Return a sort key: money, then tokens."""
        return self.usd or 0.0, self.tokens

    def as_json(self) -> Json:
        return {"requests": self.requests, "tokens": self.tokens, "usd": self.usd, "unpriced": self.unpriced}


class Causes:
    """Sums the cost of misses by cause."""

    def __init__(self) -> None:
        self._amounts: dict[str, Amount] = defaultdict(Amount)

    def add(self, miss: Miss) -> None:
        self._amounts[str(miss.cause)] += _lost(miss)

    def dearest_first(self) -> dict[str, Amount]:
        return dearest_first(self._amounts)


@dataclass
class Totals:
    """Sums costs, keeping the provider's figures apart from pxcache's estimates."""

    requests: int = 0
    failed: int = 0  # rejected, aborted, or ended by an error
    skipped: int = 0  # passed on unread
    billed_reported: Amount = Amount()
    billed_estimated: Amount = Amount()
    saved_measured: Amount = Amount()  # the direct bill was counted by the provider, or nothing was changed
    saved_estimated: Amount = Amount()
    direct: Amount = Amount()
    output: Amount = Amount()  # all other amounts are of input
    direct_without_output: Amount = Amount()  # of the priced requests whose output's cost is unknown
    saved_without_output: Amount = Amount()
    causes: dict[str, Amount] = field(default_factory=dict)  # what misses lost
    epochs: Amount = Amount()  # the cache that they gave up on purpose
    renewals: Amount = Amount()  # what they were billed
    recovered: Amount = Amount()  # the misses that they prevented
    shadow_checks: Amount = Amount()  # what their input was billed
    rereads: dict[str, Amount] = field(default_factory=dict)  # by step; `requests` counts the results
    billed_units: float = 0.0  # plain input tokens, weighted by cache price
    direct_units: float = 0.0
    read_tokens: int = 0
    input_tokens: int = 0  # of the requests whose replies gave a cache figure
    first: float | None = None  # the time of the earliest event
    last: float | None = None

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Totals":
        totals = cls()
        for event in events:
            totals.add(event)
        return totals

    def add(self, event: Event) -> None:
        self.cover(event.time, event.time)
        if not event.is_request:
            return
        self.requests += 1
        self.skipped += event.kind == "skipped"
        self.failed += event.outcome != "ok"
        if miss := real_miss(event):
            self.causes[str(miss.cause)] = self.causes.get(miss.cause, Amount()) + _lost(miss)
        elif event.miss:
            self.epochs += _lost(event.miss)
        if (bill := event.bill) is None:
            return
        if event.usage.input is not None and event.usage.read is not None:
            self.input_tokens += event.usage.input
            self.read_tokens += event.usage.read
        billed, saved = Amount.of(bill.billed_tokens, bill.billed_usd), Amount.of(bill.saved_tokens, bill.saved_usd)
        if event.kind == "keep_alive":
            self.renewals += billed
        if bill.recovered_tokens:
            self.recovered += Amount.of(bill.recovered_tokens, bill.recovered_usd)
        if event.kind == "shadow":
            self.shadow_checks += billed
        for one in event.rereads:
            charge = Amount(one.results, one.tokens, one.usd, one.results * (one.usd is None))
            self.rereads[one.step] = self.rereads.get(one.step, Amount()) + charge
        if bill.billed_basis == "estimated":
            self.billed_estimated += billed
        else:
            self.billed_reported += billed
        if bill.direct_basis != "unchanged" and "estimated" in (bill.billed_basis, bill.direct_basis):
            self.saved_estimated += saved
        else:
            self.saved_measured += saved
        direct = Amount.of(bill.direct_tokens, bill.direct_usd)
        self.direct += direct
        if event.usage.output is not None:
            self.output += Amount.of(event.usage.output, bill.output_usd)
        if bill.output_usd is None and bill.direct_usd is not None:
            self.direct_without_output += direct
            self.saved_without_output += saved
        self.billed_units += bill.billed_units
        self.direct_units += bill.direct_units

    def cover(self, first: float, last: float) -> None:
        """Widen the span of time to hold these two."""
        self.first = first if self.first is None else min(self.first, first)
        self.last = last if self.last is None else max(self.last, last)

    @property
    def lost(self) -> Amount:
        """Return what all misses lost."""
        return sum(self.causes.values(), Amount())

    @property
    def billed(self) -> Amount:
        return self.billed_reported + self.billed_estimated

    @property
    def saved(self) -> Amount:
        """Return the net saving, negative for a loss."""
        return self.saved_measured + self.saved_estimated

    @property
    def renewals_net_usd(self) -> float:
        """Return what renewals recovered, less what they cost. Only priced models get them."""
        return (self.recovered.usd or 0.0) - (self.renewals.usd or 0.0)

    @property
    def all_rereads(self) -> Amount:
        return sum(self.rereads.values(), Amount())

    @property
    def saved_after_rereads_usd(self) -> float | None:
        return None if self.saved.usd is None else self.saved.usd - (self.all_rereads.usd or 0.0)

    @property
    def hit_rate(self) -> float | None:
        return self.read_tokens / self.input_tokens if self.input_tokens else None

    @property
    def bill_ratio(self) -> float | None:
        """Return billed over direct cost, in price units so that unpriced models count."""
        return self.billed_units / self.direct_units if self.direct_units else None

    @property
    def saved_share(self) -> float | None:
        """Return the share of the direct bill saved: in money if all is priced, else in price units."""
        if self.direct.usd and not self.direct.unpriced:
            return (self.saved.usd or 0.0) / self.direct.usd
        return None if self.bill_ratio is None else 1 - self.bill_ratio

    @property
    def whole_bill_usd(self) -> float | None:
        """Return what input and output were billed, as far as they have a price."""
        return None if self.billed.usd is None else self.billed.usd + (self.output.usd or 0.0)

    @property
    def saved_share_of_whole(self) -> float | None:
        """Return the saving over the direct bill with its output, on the requests for which both have a price."""
        if not self.output.usd:
            return None
        saved = (self.saved.usd or 0.0) - (self.saved_without_output.usd or 0.0)
        return saved / ((self.direct.usd or 0.0) - (self.direct_without_output.usd or 0.0) + self.output.usd)

    def as_json(self) -> Json:
        return {
            "requests": self.requests,
            "failed": self.failed,
            "skipped": self.skipped,
            "hit_rate": self.hit_rate,
            "bill_ratio": self.bill_ratio,
            "billed_units": round(self.billed_units, 1),
            "direct_units": round(self.direct_units, 1),
            "billed": _split(self.billed, reported=self.billed_reported, estimated=self.billed_estimated),
            "direct": self.direct.as_json(),
            "saved": _split(self.saved, measured=self.saved_measured, estimated=self.saved_estimated),
            "output": self.output.as_json(),
            "whole_bill_usd": self.whole_bill_usd,
            "saved_share_of_whole": self.saved_share_of_whole,
            "rereads": self.all_rereads.as_json() | {"by_step": {s: one.as_json() for s, one in self.rereads.items()}},
            "saved_after_rereads_usd": self.saved_after_rereads_usd,
            "shadow_checks": self.shadow_checks.as_json(),
            "misses": self.lost.as_json(),
            "epochs": self.epochs.as_json(),
            "renewals": {
                "spent": self.renewals.as_json(),
                "recovered": self.recovered.as_json(),
                "net_usd": self.renewals_net_usd,
            },
        }


@dataclass(frozen=True)
class Missed:
    """A miss, and the request that had it."""

    id: str
    time: float
    model: str
    conversation: str
    turn: int
    miss: Miss

    @classmethod
    def of(cls, event: Event, miss: Miss) -> "Missed":
        return cls(event.id, event.time, event.model, event.conversation, event.turn, miss)


@dataclass
class Report:
    """Totals in all and by group. It keeps no event, only the `most_misses` dearest misses."""

    most_misses: int = 10
    total: Totals = field(default_factory=Totals)
    _groups: dict[str, dict[str, Totals]] = field(default_factory=lambda: {by: defaultdict(Totals) for by in GROUPINGS})
    misses: list[Missed] = field(default_factory=list)  # dearest first

    def add(self, event: Event) -> None:
        self.total.add(event)
        keys = (event.conversation, event.model, date.fromtimestamp(event.time).isoformat())
        for grouping, key in zip(GROUPINGS, keys, strict=True):
            self._groups[grouping][key].add(event)
        if miss := real_miss(event):
            self.misses.append(Missed.of(event, miss))
            self.misses.sort(key=lambda missed: _lost(missed.miss).rank, reverse=True)
            del self.misses[self.most_misses :]

    def by(self, grouping: str) -> dict[str, Totals]:
        """Return totals by group: days newest first, others dearest first. "" holds requests with no group."""
        groups = self._groups[grouping].items()
        if grouping == "day":
            return dict(sorted(groups, key=lambda group: group[0], reverse=True))
        return dict(sorted(groups, key=lambda group: group[1].billed.rank, reverse=True))

    @property
    def causes(self) -> dict[str, Amount]:
        """Return the cost of misses by cause, dearest first."""
        return dearest_first(self.total.causes)


def real_miss(event: Event) -> Miss | None:
    """Return the event's miss, unless that is the planned cost of an epoch."""
    return event.miss if event.miss and event.miss.cause != Cause.EPOCH else None


def dearest_first(amounts: Mapping[str, Amount]) -> dict[str, Amount]:
    return dict(sorted(amounts.items(), key=lambda named: named[1].rank, reverse=True))


def _lost(miss: Miss) -> Amount:
    return Amount.of(miss.lost_tokens, miss.lost_usd)


def _split(whole: Amount, **parts: Amount) -> Json:
    return whole.as_json() | {name: part.as_json() for name, part in parts.items()}
