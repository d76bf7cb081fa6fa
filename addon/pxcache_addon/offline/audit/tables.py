"""An audit's figures as tables, which both the terminal and the page show."""

from collections.abc import Mapping

from pxcache_addon.offline.audit.advice import advice_for
from pxcache_addon.offline.audit.findings import ProfileBill
from pxcache_addon.offline.audit.spending import LoggedSpending, whole_bill
from pxcache_addon.reporting.figures import Figures, dearest_first
from pxcache_addon.reporting.numbers import counted, dollars, moment, percent, tokens
from pxcache_addon.reporting.summary import cause_of, money
from pxcache_addon.reporting.table import Row, Table


def totals(spending: LoggedSpending) -> Table:
    """Return the name, value and detail of each main figure, under a title that says what was read."""
    total = spending.total
    input_parts = (
        f"read {tokens(total.read_tokens)}, written {tokens(total.written_tokens)}, fresh {tokens(total.fresh_tokens)}"
    )
    bill_parts = ""
    misses = counted(total.lost.requests, "miss")
    if total.whole_bill_usd:
        bill_parts = f"input {dollars(total.billed.usd or 0)}, output {dollars(total.output.usd or 0)}"
        misses += f", {percent((total.lost.usd or 0) / total.whole_bill_usd)} of the bill"
    rows = [
        ("Spent", money(whole_bill(total)), bill_parts),
        ("Lost to misses", money(total.lost), misses),
        ("Hit rate", percent(total.hit_rate), input_parts),
    ]
    return Table(_headline(spending), rows)


def _headline(spending: LoggedSpending) -> str:
    days = list(spending.by("day"))
    span = f"on {days[0]}" if len(days) == 1 else f"from {days[-1]} to {days[0]}"
    sizes = f"{counted(spending.total.requests, 'request')} in {counted(len(spending.shares), 'log')}"
    return f"{sizes} of {', '.join(spending.by('agent'))}, {span}"


def grouped(spending: LoggedSpending, grouping: str, most_rows: int) -> Table:
    """Return the sums by day, project, model or agent. Those beyond `most_rows` share one row."""
    groups = list(spending.by(grouping).items())
    rest = [figures for _, figures in groups[most_rows:]]
    if len(rest) > 1:
        groups[most_rows:] = [(f"{len(rest):,} more", sum(rest, Figures()))]
    return Table(
        f"By {grouping}",
        [_group_row(name, figures) for name, figures in groups],
        headings=(grouping, "spent", "lost", "requests", "input", "output", "hit rate"),
        bars=[parts_of(figures) for _, figures in groups],
    )


def _group_row(name: str, figures: Figures) -> Row:
    return (
        name,
        money(whole_bill(figures)),
        _dollars_if_any(figures.lost.usd),
        f"{figures.requests:,}",
        tokens(figures.input_tokens),
        tokens(figures.output.tokens),
        percent(figures.hit_rate),
    )


def parts_of(figures: Figures) -> dict[str, float]:
    """Return a bill split into the input that was needed, the input that misses added, and the output."""
    lost = figures.lost.usd or 0
    return {"input": (figures.billed.usd or 0) - lost, "lost": lost, "output": figures.output.usd or 0}


def causes(spending: LoggedSpending) -> Table:
    losses = dearest_first(spending.total.causes)
    rows = [
        (cause, money(lost), f"{lost.requests:,}", tokens(lost.tokens), advice_for(cause, "").text)
        for cause, lost in losses.items()
    ]
    return Table(
        "Misses by cause",
        rows,
        headings=("cause", "lost", "misses", "tokens", "advice"),
        right=(1, 2, 3),
        bars=[{"lost": lost.usd or 0} for lost in losses.values()],
    )


def dearest_misses(spending: LoggedSpending) -> Table:
    rows = []
    for _, reply in spending.dearest_misses:
        miss = reply.miss
        assert miss
        when = moment(reply.at)
        rows.append((when, dollars(miss.lost_usd), tokens(miss.lost_tokens), cause_of(miss), reply.project))
    return Table("The dearest misses", rows, headings=("time", "lost", "tokens", "cause", "project"), right=(1, 2))


def profiles(bills: Mapping[str, ProfileBill]) -> Table:
    bars = [
        {"bill": bill.usd - bill.renewals_usd, "renewals": bill.renewals_usd, "re-reads": bill.rereads_usd}
        for bill in bills.values()
    ]
    return Table(
        "The whole bill with pxcache",
        [_profile_row(name, bill) for name, bill in bills.items()],
        headings=("profile", "bill", "saved", "share", "renewals in it", "re-reads", "with re-reads"),
        bars=bars,
    )


def _profile_row(name: str, bill: ProfileBill) -> Row:
    return (
        name,
        dollars(bill.usd),
        dollars(bill.saved_usd),
        percent(bill.saved_share),
        _dollars_if_any(bill.renewals_usd),
        _dollars_if_any(bill.rereads_usd),
        dollars(bill.usd_with_rereads),
    )


def _dollars_if_any(usd: float | None) -> str:
    return dollars(usd) if usd else ""
