"""Sums over events: the net saving, the hit rate and the misses, in all and by conversation, model, day and cause."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from datetime import date

from pxcache_core.diagnose.causes import Miss
from pxcache_core.diagnose.event import Event
from pxcache_core.jsonio import Json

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
        """For one request."""
        return cls(1, tokens, usd, int(usd is None))

    def __add__(self, other: "Amount") -> "Amount":
        requests, unpriced = self.requests + other.requests, self.unpriced + other.unpriced
        usd = None if unpriced == requests > 0 else (self.usd or 0.0) + (other.usd or 0.0)
        return Amount(requests, self.tokens + other.tokens, usd, unpriced)

    @property
    def rank(self) -> tuple[float, int]:
        """Orders by money, then by tokens."""
        return self.usd or 0.0, self.tokens


class Causes:
    """What misses lost, by cause."""

    def __init__(self) -> None:
        self._amounts: dict[str, Amount] = defaultdict(Amount)

    def add(self, miss: Miss) -> None:
        self._amounts[str(miss.cause)] += _lost(miss)

    def dearest_first(self) -> dict[str, Amount]:
        return dict(sorted(self._amounts.items(), key=lambda cause: cause[1].rank, reverse=True))


@dataclass
class Totals:
    """Input only. What a provider reported or counted is summed apart from what pxcache estimated."""

    requests: int = 0
    failed: int = 0  # rejected, aborted, or ended by an error
    skipped: int = 0  # passed on unread
    billed_reported: Amount = Amount()
    billed_estimated: Amount = Amount()
    saved_measured: Amount = Amount()  # the direct bill was counted by the provider, or nothing was changed
    saved_estimated: Amount = Amount()
    direct: Amount = Amount()
    lost: Amount = Amount()  # to misses
    billed_units: float = 0.0  # plain input tokens, weighted by cache price
    direct_units: float = 0.0
    read_tokens: int = 0
    input_tokens: int = 0  # of the requests whose replies gave a cache figure

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Totals":
        totals = cls()
        for event in events:
            totals.add(event)
        return totals

    def add(self, event: Event) -> None:
        self.requests += 1
        self.skipped += event.kind == "skipped"
        self.failed += event.outcome != "ok"
        if event.miss:
            self.lost += _lost(event.miss)
        if (bill := event.bill) is None:
            return
        if event.usage.input is not None and event.usage.read is not None:
            self.input_tokens += event.usage.input
            self.read_tokens += event.usage.read
        billed, saved = Amount.of(bill.billed_tokens, bill.billed_usd), Amount.of(bill.saved_tokens, bill.saved_usd)
        if bill.billed_basis == "estimated":
            self.billed_estimated += billed
        else:
            self.billed_reported += billed
        if bill.direct_basis != "unchanged" and "estimated" in (bill.billed_basis, bill.direct_basis):
            self.saved_estimated += saved
        else:
            self.saved_measured += saved
        self.direct += Amount.of(bill.direct_tokens, bill.direct_usd)
        self.billed_units += bill.billed_units
        self.direct_units += bill.direct_units

    @property
    def billed(self) -> Amount:
        return self.billed_reported + self.billed_estimated

    @property
    def saved(self) -> Amount:
        """Negative for a loss."""
        return self.saved_measured + self.saved_estimated

    @property
    def hit_rate(self) -> float | None:
        return self.read_tokens / self.input_tokens if self.input_tokens else None

    @property
    def bill_ratio(self) -> float | None:
        """The bill over the direct bill, in price units, so that unpriced models count too."""
        return self.billed_units / self.direct_units if self.direct_units else None

    @property
    def saved_share(self) -> float | None:
        """Of the direct bill: in money where every price is known, and otherwise in price units."""
        if self.direct.usd and not self.direct.unpriced:
            return (self.saved.usd or 0.0) / self.direct.usd
        return None if self.bill_ratio is None else 1 - self.bill_ratio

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
            "direct": asdict(self.direct),
            "saved": _split(self.saved, measured=self.saved_measured, estimated=self.saved_estimated),
            "misses": asdict(self.lost),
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


@dataclass
class Report:
    """Totals in all and by group. It keeps no event, only the `most_misses` dearest misses."""

    most_misses: int = 10
    total: Totals = field(default_factory=Totals)
    first: float | None = None
    last: float | None = None
    _groups: dict[str, dict[str, Totals]] = field(default_factory=lambda: {by: defaultdict(Totals) for by in GROUPINGS})
    _causes: Causes = field(default_factory=Causes)
    misses: list[Missed] = field(default_factory=list)  # dearest first

    def add(self, event: Event) -> None:
        self.total.add(event)
        self.first = event.time if self.first is None else min(self.first, event.time)
        self.last = event.time if self.last is None else max(self.last, event.time)
        keys = (event.conversation, event.model, date.fromtimestamp(event.time).isoformat())
        for grouping, key in zip(GROUPINGS, keys, strict=True):
            self._groups[grouping][key].add(event)
        if miss := event.miss:
            self._causes.add(miss)
            self.misses.append(Missed(event.id, event.time, event.model, event.conversation, event.turn, miss))
            self.misses.sort(key=lambda missed: _lost(missed.miss).rank, reverse=True)
            del self.misses[self.most_misses :]

    def by(self, grouping: str) -> dict[str, Totals]:
        """Days (in local time) newest first, others dearest first. The key "" holds requests that have none."""
        groups = self._groups[grouping].items()
        if grouping == "day":
            return dict(sorted(groups, key=lambda group: group[0], reverse=True))
        return dict(sorted(groups, key=lambda group: group[1].billed.rank, reverse=True))

    @property
    def causes(self) -> dict[str, Amount]:
        """What the misses lost, dearest cause first."""
        return self._causes.dearest_first()


def _lost(miss: Miss) -> Amount:
    return Amount.of(miss.lost_tokens, miss.lost_usd)


def _split(whole: Amount, **parts: Amount) -> Json:
    return asdict(whole) | {name: asdict(part) for name, part in parts.items()}
