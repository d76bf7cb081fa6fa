"""An audit's figures in words and rows, as both the terminal and the page show them."""

from collections.abc import Mapping
from typing import NamedTuple

from pxcache_addon.offline.audit.findings import Bill
from pxcache_addon.offline.audit.misses import ADVICE
from pxcache_addon.offline.audit.recorded import Recorded, Spend
from pxcache_addon.reporting.summary import counted, dollars, moment, money, percent, tokens


class Row(NamedTuple):
    cells: tuple[str, ...]
    bar: Mapping[str, float] = {}  # the dollars in each part of the row's bar, on the page


class Table(NamedTuple):
    title: str
    headings: tuple[str, ...]
    rows: list[Row]
    left: tuple[int, ...] = (0,)  # the columns that hold words


def headline(recorded: Recorded) -> str:
    """Return what was read, and from which days."""
    days = list(recorded.by("day"))
    span = f"on {days[0]}" if len(days) == 1 else f"from {days[-1]} to {days[0]}"
    sizes = f"{counted(recorded.total.requests, 'request')} in {counted(len(recorded.shares), 'log')}"
    return f"{sizes} of {', '.join(recorded.by('agent'))}, {span}"


def totals(recorded: Recorded) -> list[tuple[str, str, str]]:
    """Return the name, value and detail of each main figure."""
    total, lost = recorded.total, recorded.lost
    split = f"read {tokens(total.read)}, written {tokens(total.written)}, fresh {tokens(total.fresh)}"
    bill = f"input {dollars(total.input_usd)}, output {dollars(total.output_usd)}" if total.usd else ""
    share = f", {percent(total.lost_usd / total.usd)} of the bill" if total.usd else ""
    return [
        ("Spent", money(total.amount), bill),
        ("Lost to misses", money(lost), counted(lost.requests, "miss") + share),
        ("Hit rate", percent(total.hit_rate), split),
    ]


def spending(recorded: Recorded, grouping: str, most_rows: int) -> Table:
    """Return the sums by day, project, model or agent. Those beyond `most_rows` share one row."""
    groups = list(recorded.by(grouping).items())
    if len(rest := groups[most_rows:]) > 1:
        groups[most_rows:] = [(f"{len(rest):,} more", sum((spend for _, spend in rest), Spend()))]
    headings = grouping, "spent", "lost", "requests", "input", "output", "hit rate"
    return Table(f"By {grouping}", headings, [_spend_row(name, spend) for name, spend in groups])


def parts_of(spend: Spend) -> dict[str, float]:
    """Return a bill split into the input that was needed, the input that misses added, and the output."""
    return {"input": spend.input_usd - spend.lost_usd, "lost": spend.lost_usd, "output": spend.output_usd}


def causes(recorded: Recorded) -> Table:
    rows = [
        Row((str(cause), money(lost), f"{lost.requests:,}", tokens(lost.tokens), ADVICE[cause]), {"lost": lost.rank[0]})
        for cause, lost in recorded.causes.items()
    ]
    return Table("Misses by cause", ("cause", "lost", "misses", "tokens", "advice"), rows, left=(0, 4))


def dearest(recorded: Recorded) -> Table:
    rows = [
        Row((moment(at), dollars(loss.usd), tokens(loss.tokens), str(loss), project))
        for loss, at, project, _, _ in recorded.dearest
    ]
    return Table("The dearest misses", ("time", "lost", "tokens", "cause", "project"), rows, left=(0, 3, 4))


def profiles(bills: Mapping[str, Bill]) -> Table:
    headings = "profile", "bill", "saved", "share", "renewals in it", "re-reads", "with re-reads"
    return Table("The whole bill with pxcache", headings, [_bill_row(name, bill) for name, bill in bills.items()])


def _spend_row(name: str, spend: Spend) -> Row:
    counts = f"{spend.requests:,}", tokens(spend.input), tokens(spend.output), percent(spend.hit_rate)
    return Row((name, money(spend.amount), _if_any(spend.lost_usd), *counts), parts_of(spend))


def _bill_row(name: str, bill: Bill) -> Row:
    saving = dollars(bill.saved_usd), percent(bill.saved_share)
    extras = _if_any(bill.renewals_usd), _if_any(bill.rereads_usd), dollars(bill.usd_with_rereads)
    bar = {"bill": bill.usd - bill.renewals_usd, "renewals": bill.renewals_usd, "re-reads": bill.rereads_usd}
    return Row((name, dollars(bill.usd), *saving, *extras), bar)


def _if_any(usd: float) -> str:
    return dollars(usd) if usd else ""
