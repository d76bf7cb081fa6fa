"""An audit's figures as tables, which both the terminal and the page show."""

from collections.abc import Mapping

from pxcache_addon.offline.audit.findings import ProfileBill
from pxcache_addon.offline.audit.spending import LoggedSpending, Session, whole_bill
from pxcache_addon.reporting import words
from pxcache_addon.reporting.figures import Figures, local_day
from pxcache_addon.reporting.numbers import counted, dollars, moment, percent, tokens
from pxcache_addon.reporting.summary import cause_of, money, with_detail
from pxcache_addon.reporting.table import Row, Table


def totals(spending: LoggedSpending) -> Table:
    """Return the name, value and detail of each main figure, under a title that says what was read."""
    total = spending.total
    input_parts = (
        f"{tokens(total.read_tokens)} input tokens read from the cache, {tokens(total.written_tokens)} written to it, "
        f"{tokens(total.fresh_tokens)} {words.NOT_CACHED}"
    )
    bill_parts = ""
    misses = counted(total.lost.requests, "miss")
    if total.whole_bill_usd:
        bill_parts = f"input {dollars(total.billed.usd or 0)}, output {dollars(total.output.usd or 0)}"
        misses += f", {percent((total.lost.usd or 0) / total.whole_bill_usd)} of the bill"
    rows = [
        ("Spent", money(whole_bill(total)), bill_parts),
        ("Lost to misses", money(total.lost), misses),
        ("Cache hit rate", percent(total.hit_rate), input_parts),
    ]
    return Table(_headline(spending), rows)


def _headline(spending: LoggedSpending) -> str:
    sizes = f"{counted(spending.total.requests, 'request')} in {counted(len(spending.shares), 'log')}"
    return f"{sizes} of {', '.join(spending.by('agent'))}, {spending.span}"


def grouped(spending: LoggedSpending, grouping: str, most_rows: int | None = None) -> Table:
    """Return the sums by one of `GROUPINGS`. Those beyond `most_rows` share one row."""
    groups = list(spending.by(grouping).items())
    bars = [parts_of(figures) for _, figures in groups]
    if most_rows and len(groups) > most_rows + 1:
        rest = [figures for _, figures in groups[most_rows:]]
        groups[most_rows:] = [(f"{len(rest):,} more", sum(rest, Figures()))]
        bars[most_rows:] = [{}]  # their sum would dwarf the other bars
    if grouping == "session":
        rows = [_session_row(name, figures, spending.sessions.get(name)) for name, figures in groups]
        headings = ("session", "spent", "lost", "requests", "began", "project")
        return Table("By session", rows, headings, right=(1, 2, 3, 4), bars=bars)
    return Table(
        f"By {grouping}",
        [_group_row(name, figures) for name, figures in groups],
        headings=(grouping, "spent", "lost to misses", "requests", "tokens in", "tokens out", "hit rate"),
        bars=bars,
    )


def _session_row(name: str, figures: Figures, session: Session | None) -> Row:
    sums = _group_row(name, figures)[:4]
    if session is None or figures.first is None:
        return (*sums, "", "")
    return (*sums, local_day(figures.first), session.project)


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
    """Return each cause with its advice. One has several rows if the advice differs between agents."""
    losses = spending.losses
    names_agents = len(spending.by("agent")) > 1
    rows = []
    for loss in losses:
        cause = with_detail(words.cause_phrase(loss.cause), ", ".join(loss.agents) if names_agents else "")
        rows.append((cause, money(loss.amount), f"{loss.amount.requests:,}", loss.sureness, loss.advice.text))
    return Table(
        "Misses by cause",
        rows,
        headings=("cause", "lost", "misses", "how sure", "advice"),
        right=(1, 2),
        bars=[{"lost": loss.amount.usd or 0} for loss in losses],
    )


def dearest_misses(spending: LoggedSpending) -> Table:
    rows = []
    for _, reply in spending.dearest_misses:
        miss = reply.miss
        assert miss
        lost = (dollars(miss.lost_usd), tokens(miss.lost_tokens))
        rows.append((moment(reply.at)[:-3], *lost, miss.certainty, reply.project, cause_of(miss)))
    headings = ("time", "lost", "tokens", "how sure", "project", "cause")
    return Table("The dearest misses", rows, headings, right=(1, 2))


def profiles(bills: Mapping[str, ProfileBill]) -> Table:
    return Table(
        "What each profile would have saved",
        [_profile_row(name, bill) for name, bill in bills.items()],
        headings=("profile", "saved", words.PERCENT_SAVED, "bill", "what it does and gives up"),
        right=(1, 2, 3),
        note=_profiles_note(bills),
    )


def _profiles_note(bills: Mapping[str, ProfileBill]) -> str:
    """Explain the ranges and the renewals, where there are any."""
    sentences = []
    if any(dollars(bill.usd) != dollars(bill.usd_with_rereads) for bill in bills.values()):
        sentences.append(words.RANGE_EXPLAINED)
    renewals = [f"{dollars(bill.renewals_usd)} under {name}" for name, bill in bills.items() if bill.renewals_usd]
    if renewals:
        sentences.append(
            f"The bills include what pxcache spends to keep the cache warm during pauses: {words.listed(renewals)}. "
            "That is lost where a session does not go on in time."
        )
    return " ".join(sentences)


def _profile_row(name: str, bill: ProfileBill) -> Row:
    recorded_usd = bill.usd + bill.saved_usd
    least_share = bill.saved_after_rereads_usd / recorded_usd if recorded_usd else 0
    return (
        name,
        words.amount_range(dollars(bill.saved_after_rereads_usd), dollars(bill.saved_usd)),
        words.amount_range(percent(least_share), percent(bill.saved_share)),
        words.amount_range(dollars(bill.usd), dollars(bill.usd_with_rereads)),
        words.PROFILE_SENTENCES[name],
    )


def _dollars_if_any(usd: float | None) -> str:
    return dollars(usd) if usd else ""
