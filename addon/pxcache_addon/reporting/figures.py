"""The one way to add up tokens and money.

`figures_of` turns an event into `Figures`, and figures are added with `+`. The report, the page, the status line, the
guard, the metrics and the audit all get their sums this way, so they cannot disagree.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import date
from typing import Self

from msgspec import Struct

from pxcache_core.diagnostics.causes import Cause, Miss
from pxcache_core.diagnostics.event import Bill, Event
from pxcache_core.prompt.jsonio import Json


class Amount(Struct, frozen=True, gc=False):
    """The tokens and dollars of some requests.

    `usd` leaves out the `unpriced` requests, whose model has no known price. It is None if they are all unpriced.
    """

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
        """Return the amount that has these sums."""
        # A re-read also costs money on later requests, which count no request of their own.
        if requests and unpriced == requests and not usd:
            return cls(requests, tokens, None, unpriced)
        return cls(requests, tokens, usd, unpriced)

    def __add__(self, other: "Amount") -> "Amount":
        if other is _NOTHING:
            return self
        requests = self.requests + other.requests
        tokens = self.tokens + other.tokens
        usd = (self.usd or 0.0) + (other.usd or 0.0)
        if self.unpriced or other.unpriced:
            return self.summed(requests, tokens, usd, self.unpriced + other.unpriced)
        return Amount(requests, tokens, usd)

    @property
    def rank(self) -> tuple[float, int]:
        """A sort key: dollars, then tokens."""
        return self.usd or 0.0, self.tokens

    def as_json(self) -> Json:
        return {"requests": self.requests, "tokens": self.tokens, "usd": self.usd, "unpriced": self.unpriced}


_NOTHING = Amount()


class Figures(Struct):
    """The figures of one request, or the sums of many. What a provider reported is kept apart from estimates.

    All amounts but `output` are of input.
    """

    requests: int = 0
    failed: int = 0  # rejected, aborted, or ended by an error
    skipped: int = 0  # passed on unread
    input_tokens: int = 0  # of the requests whose replies gave a cache figure
    read_tokens: int = 0  # those of them that were read from the cache
    written_tokens: int = 0  # those of them that were written to it
    billed_units: float = 0.0  # plain input tokens, weighted by cache price
    direct_units: float = 0.0
    billed_reported: Amount = _NOTHING
    billed_estimated: Amount = _NOTHING
    saved_measured: Amount = _NOTHING  # the direct bill was counted by the provider, or nothing was changed
    saved_estimated: Amount = _NOTHING
    direct: Amount = _NOTHING  # what the client's own requests would have cost
    output: Amount = _NOTHING
    direct_without_output: Amount = _NOTHING  # of the priced requests whose output's cost is unknown
    saved_without_output: Amount = _NOTHING
    epochs: Amount = _NOTHING  # the cache that epochs gave up on purpose
    renewals: Amount = _NOTHING  # what renewals were billed
    recovered: Amount = _NOTHING  # the misses that renewals prevented
    shadow_checks: Amount = _NOTHING  # what shadow checks were billed
    causes: dict[str, Amount] = {}  # what misses lost, by cause
    rereads: dict[str, Amount] = {}  # by step; `requests` counts the results that were fetched again
    first: float | None = None  # the time of the earliest event
    last: float | None = None

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Figures":
        """Return the sum of the figures of some events."""
        total = Figures()
        for event in events:
            total += figures_of(event)
        return total

    def __iadd__(self, other: "Figures") -> Self:
        for name in _ADDED_FIELDS:
            added = getattr(other, name)
            if added is not _NOTHING and added:
                setattr(self, name, getattr(self, name) + added)
        for cause, lost in other.causes.items():
            self.causes[cause] = self.causes.get(cause, _NOTHING) + lost
        for step, charge in other.rereads.items():
            self.rereads[step] = self.rereads.get(step, _NOTHING) + charge
        if self.first is None or (other.first is not None and other.first < self.first):
            self.first = other.first
        if self.last is None or (other.last is not None and other.last > self.last):
            self.last = other.last
        return self

    def __add__(self, other: "Figures") -> "Figures":
        total = Figures()
        total += self
        total += other
        return total

    @property
    def lost(self) -> Amount:
        """What all misses lost."""
        return sum(self.causes.values(), _NOTHING)

    @property
    def billed(self) -> Amount:
        return self.billed_reported + self.billed_estimated

    @property
    def saved(self) -> Amount:
        """The net saving, which is negative for a loss."""
        return self.saved_measured + self.saved_estimated

    @property
    def fresh_tokens(self) -> int:
        """The input tokens that were neither read from the cache nor written to it."""
        return self.input_tokens - self.read_tokens - self.written_tokens

    @property
    def renewals_net_usd(self) -> float:
        """What renewals recovered, less what they cost. Only models with a price get renewals."""
        return (self.recovered.usd or 0.0) - (self.renewals.usd or 0.0)

    @property
    def all_rereads(self) -> Amount:
        return sum(self.rereads.values(), _NOTHING)

    @property
    def saved_after_rereads_usd(self) -> float | None:
        if self.saved.usd is None:
            return None
        return self.saved.usd - (self.all_rereads.usd or 0.0)

    @property
    def hit_rate(self) -> float | None:
        if not self.input_tokens:
            return None
        return self.read_tokens / self.input_tokens

    @property
    def bill_ratio(self) -> float | None:
        """The billed cost over the direct cost. Both are in price units, so that unpriced models count."""
        if not self.direct_units:
            return None
        return self.billed_units / self.direct_units

    @property
    def saved_share(self) -> float | None:
        """The share of the direct bill that was saved: in dollars if every model has a price, else in price units."""
        if self.direct.usd and not self.direct.unpriced:
            return (self.saved.usd or 0.0) / self.direct.usd
        if self.bill_ratio is None:
            return None
        return 1 - self.bill_ratio

    @property
    def whole_bill_usd(self) -> float | None:
        """What input and output were billed, as far as they have a price."""
        if self.billed.usd is None:
            return None
        return self.billed.usd + (self.output.usd or 0.0)

    @property
    def saved_share_of_whole(self) -> float | None:
        """The saving over the direct bill with its output, on the requests for which both have a price."""
        if not self.output.usd:
            return None
        saved = (self.saved.usd or 0.0) - (self.saved_without_output.usd or 0.0)
        direct = (self.direct.usd or 0.0) - (self.direct_without_output.usd or 0.0)
        return saved / (direct + self.output.usd)

    def as_json(self) -> Json:
        rereads_by_step = {step: amount.as_json() for step, amount in self.rereads.items()}
        return {
            "requests": self.requests,
            "failed": self.failed,
            "skipped": self.skipped,
            "hit_rate": self.hit_rate,
            "bill_ratio": self.bill_ratio,
            "billed_units": round(self.billed_units, 1),
            "direct_units": round(self.direct_units, 1),
            "billed": _with_parts(self.billed, reported=self.billed_reported, estimated=self.billed_estimated),
            "direct": self.direct.as_json(),
            "saved": _with_parts(self.saved, measured=self.saved_measured, estimated=self.saved_estimated),
            "output": self.output.as_json(),
            "whole_bill_usd": self.whole_bill_usd,
            "saved_share_of_whole": self.saved_share_of_whole,
            "rereads": self.all_rereads.as_json() | {"by_step": rereads_by_step},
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


_ADDED_FIELDS = [name for name in Figures.__struct_fields__ if name not in ("causes", "rereads", "first", "last")]


def figures_of(event: Event) -> Figures:
    """Return the figures of one event."""
    figures = Figures(first=event.time, last=event.time)
    if not event.is_request or event.asks_for_resend:  # the resend counts in its place
        return figures
    figures.requests = 1
    figures.skipped = int(event.kind == "skipped")
    figures.failed = int(event.outcome != "ok")
    if event.miss:
        lost = Amount.of(event.miss.lost_tokens, event.miss.lost_usd)
        if real_miss(event):
            figures.causes[str(event.miss.cause)] = lost
        else:
            figures.epochs = lost
    if event.bill:
        _set_input(figures, event, event.bill)
        _set_output(figures, event, event.bill)
        _set_side_effects(figures, event, event.bill)
    return figures


def _set_input(figures: Figures, event: Event, bill: Bill) -> None:
    usage = event.usage
    if usage.input is not None and usage.read is not None:
        figures.input_tokens = usage.input
        figures.read_tokens = usage.read
        figures.written_tokens = usage.written or 0
    figures.billed_units = bill.billed_units
    figures.direct_units = bill.direct_units
    figures.direct = Amount.of(bill.direct_tokens, bill.direct_usd)
    billed = Amount.of(bill.billed_tokens, bill.billed_usd)
    if bill.billed_basis == "estimated":
        figures.billed_estimated = billed
    else:
        figures.billed_reported = billed
    saved = Amount.of(bill.saved_tokens, bill.saved_usd)
    is_estimated = bill.billed_basis == "estimated" or bill.direct_basis != "counted"
    if is_estimated and bill.direct_basis != "unchanged":
        figures.saved_estimated = saved
    else:
        figures.saved_measured = saved


def _set_output(figures: Figures, event: Event, bill: Bill) -> None:
    if event.usage.output is not None:
        figures.output = Amount.of(event.usage.output, bill.output_usd)
    if bill.output_usd is None and bill.direct_usd is not None:
        figures.direct_without_output = figures.direct
        figures.saved_without_output = figures.saved


def _set_side_effects(figures: Figures, event: Event, bill: Bill) -> None:
    """Set what pxcache's own requests cost and recovered, and what the agent paid to fetch hidden text again."""
    if event.kind == "keep_alive":
        figures.renewals = figures.billed
    if event.kind == "shadow":
        figures.shadow_checks = figures.billed
    if bill.recovered_tokens:
        figures.recovered = Amount.of(bill.recovered_tokens, bill.recovered_usd)
    for reread in event.rereads:
        unpriced = reread.results if reread.usd is None else 0
        charge = Amount(reread.results, reread.tokens, reread.usd, unpriced)
        figures.rereads[reread.step] = figures.rereads.get(reread.step, _NOTHING) + charge


class Missed(Struct, frozen=True):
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


class Breakdown:
    """Running sums of events, in all and by conversation, model and day. It keeps only the dearest misses."""

    def __init__(self, most_misses: int = 10) -> None:
        self.total = Figures()
        self.misses: list[Missed] = []  # dearest first
        self._most_misses = most_misses
        self._groups: dict[str, dict[str, Figures]] = defaultdict(lambda: defaultdict(Figures))

    def add(self, event: Event) -> None:
        figures = figures_of(event)
        self.total += figures
        self._groups["conversation"][event.conversation] += figures
        self._groups["model"][event.model] += figures
        self._groups["day"][local_day(event.time)] += figures
        miss = real_miss(event)
        if miss:
            self.misses.append(Missed.of(event, miss))
            self.misses.sort(key=lambda missed: (missed.miss.lost_usd or 0.0, missed.miss.lost_tokens), reverse=True)
            del self.misses[self._most_misses :]

    def by(self, grouping: str) -> dict[str, Figures]:
        """Return the sums by "conversation", "model" or "day". Days come newest first, and the others dearest first."""
        groups = self._groups[grouping].items()
        if grouping == "day":
            return dict(sorted(groups, key=lambda group: group[0], reverse=True))
        return dict(sorted(groups, key=lambda group: group[1].billed.rank, reverse=True))

    @property
    def causes(self) -> dict[str, Amount]:
        """The cost of misses by cause, dearest first."""
        return dearest_first(self.total.causes)


def real_miss(event: Event) -> Miss | None:
    """Return the event's miss, unless that is the planned cost of an epoch."""
    if event.miss and event.miss.cause != Cause.EPOCH:
        return event.miss
    return None


def dearest_first(amounts: Mapping[str, Amount]) -> dict[str, Amount]:
    return dict(sorted(amounts.items(), key=lambda named: named[1].rank, reverse=True))


def local_day(time: float) -> str:
    return date.fromtimestamp(time).isoformat()


def _with_parts(whole: Amount, **parts: Amount) -> Json:
    return whole.as_json() | {name: part.as_json() for name, part in parts.items()}
