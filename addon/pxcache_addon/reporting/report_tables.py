"""The tables of `pxcache report`."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice

from pxcache_addon.reporting import words
from pxcache_addon.reporting.figures import Amount, Figures, Missed
from pxcache_addon.reporting.numbers import counted, dollars, moment, percent, tokens
from pxcache_addon.reporting.summary import cause_of, describe_quota, money
from pxcache_addon.reporting.table import Row, Styled, Table, gain
from pxcache_addon.reporting.unused_tools import Unused
from pxcache_core.diagnostics.causes import ADVICE, Cause
from pxcache_core.prompt.usage import Quota

_PART_OF_SAVING = "part of the net saving"


def total_table(total: Figures, span: str) -> Table:
    """Return the net saving, the bill and the hit rate, under a title that counts the requests of `span`."""
    title = f"{counted(total.requests, 'request')}, {span}"
    asides = {
        "failed": total.failed,
        "passed on unread": total.skipped,
        "without a bill": total.requests - total.billed.requests - total.skipped,
        "to models without a price": total.billed.unpriced,
    }
    listed = ", ".join(f"{count:,} {what}" for what, count in asides.items() if count)
    if listed:
        title += f" ({listed})"
    return Table(title, [*_saving_rows(total), *_bill_rows(total), *_cache_rows(total)])


def group_table(by: str, left_out: str, groups: Mapping[str, Figures], top: int) -> Table:
    rows: list[Row] = [
        (
            name or "(none)",
            f"{figures.requests:,}",
            percent(figures.hit_rate),
            f"{figures.lost.requests:,}",
            _money(figures.billed),
            gain(_money(figures.saved), figures.saved_share),
            gain(percent(figures.saved_share), figures.saved_share),
        )
        for name, figures in islice(groups.items(), top)
    ]
    return Table(
        f"By {by}{left_out}", rows, (by, "requests", "hit rate", "misses", "billed", "saved", words.PERCENT_SAVED)
    )


def project_table(projects: Mapping[str, Figures], top: int) -> Table:
    table = group_table("project", shown_of(len(projects), top), projects, top)
    notes = []
    if "" in projects:
        notes.append("(none) holds side requests, and conversations whose working directory is not known.")
    if any(name.startswith("#") for name in projects):
        notes.append("A # marks a project whose name is no longer stored.")
    return replace(table, note=" ".join(notes))


def miss_tables(total: Figures, dearest: Sequence[Missed], top: int) -> list[Table]:
    """Return the dearest causes, the dearest misses, and advice on those causes."""
    causes = dict(islice(total.causes.items(), top))
    by_cause = Table(
        f"Misses by cause{shown_of(len(total.causes), top)}",
        [
            (words.cause_phrase(cause), f"{lost.requests:,}", tokens(lost.tokens), money(lost))
            for cause, lost in causes.items()
        ],
        ("cause", "misses", "tokens", "lost"),
    )
    misses = Table(
        f"Dearest misses{shown_of(total.lost.requests, top)}; `pxcache inspect ID` explains one",
        [_miss_row(missed) for missed in dearest],
        ("id", "time", "tokens", "lost", "cause"),
        right=(2, 3),
    )
    advice = Table("Advice", [(words.cause_phrase(cause), ADVICE[Cause(cause)]) for cause in causes])
    return [by_cause, misses, advice]


def quota_table(by_host: Mapping[str, Sequence[Quota]]) -> Table:
    rows = [(host, describe_quota(quotas, time.time())) for host, quotas in by_host.items()]
    return Table("Subscription quota, as last reported; on a subscription, dollars are list prices", rows)


def unused_tools_table(unused: Sequence[Unused], top: int) -> Table:
    return Table(
        f"Sent and never called{shown_of(len(unused), top)}",
        [(_name_of(tool), tokens(tool.tokens), f"{tool.requests:,}", dollars(tool.usd)) for tool in unused[:top]],
        ("tool", "tokens each time", "requests", "cost"),
    )


def shown_of(count: int, top: int) -> str:
    """Return the words for a title which say that only the first `top` rows are shown, if there are more."""
    return f" ({top} of {count:,})" if count > top else ""


def _saving_rows(total: Figures) -> Iterator[Row]:
    share = total.saved_share
    yield "net saving", gain(_money(total.saved), share), _tokens(total.saved), _change("input bill", share)
    if total.saved_measured.tokens or total.saved_measured.usd:  # requests that went unchanged confirm no saving
        yield from _part_rows({words.CONFIRMED: total.saved_measured})
    yield from _part_rows({"estimated": total.saved_estimated})
    for step, charge in sorted(total.rereads.items()):
        results = f"{counted(charge.requests, 'result')}, after: {words.step_phrase(step)}"
        yield "hidden text fetched again", money(charge), _tokens(charge), results
    if total.rereads:
        left = total.saved_after_rereads_usd
        yield "saving less that", gain(dollars(left), left)


def _bill_rows(total: Figures) -> Iterator[Row]:
    yield "billed for input", _money(total.billed), _tokens(total.billed)
    yield from _part_rows({"as the provider reported": total.billed_reported, "estimated": total.billed_estimated})
    yield from _part_rows({"for shadow checks": total.shadow_checks})
    yield words.WITHOUT_PXCACHE, _money(total.direct), _tokens(total.direct)
    if not total.output.requests:
        return
    yield "output", money(total.output), _tokens(total.output)
    whole = total.billed + total.output
    change = _change("whole bill", total.saved_share_of_whole)
    priced = total.output.requests - total.output.unpriced
    if 0 < priced < total.billed.requests:
        change += f", on the {counted(priced, 'request')} with an output price"
    yield "input and output", money(whole), _tokens(whole), change


def _cache_rows(total: Figures) -> Iterator[Row]:
    if total.lost.requests:
        yield "lost to misses", money(total.lost), _tokens(total.lost), counted(total.lost.requests, "miss")
    else:
        yield "misses", "none"
    if total.epochs.requests:
        yield words.SHORTENED, money(total.epochs), _tokens(total.epochs), f"the cache given up; {_PART_OF_SAVING}"
    if total.renewals.requests or total.recovered.requests:
        net = total.renewals_net_usd
        yield "cache renewals, net", gain(dollars(net), net), "", _PART_OF_SAVING
        yield from _part_rows({"spent": total.renewals, "recovered": total.recovered})
    yield "hit rate", percent(total.hit_rate)


def _part_rows(parts: Mapping[str, Amount]) -> Iterator[Row]:
    """Yield an indented row for each part of the row above that has any request."""
    for name, part in parts.items():
        if part.requests:
            cells = (f"  {name}", money(part), _tokens(part), counted(part.requests, "request"))
            yield [Styled(cell, "dim") for cell in cells]


def _miss_row(missed: Missed) -> Row:
    miss = missed.miss
    return missed.id, moment(missed.time)[5:-3], tokens(miss.lost_tokens), dollars(miss.lost_usd), cause_of(miss)


def _name_of(unused: Unused) -> str:
    if unused.is_server:
        return f"MCP server {unused.name} ({counted(len(unused.tools), 'tool')})"
    return unused.name


def _change(bill: str, share: float | None) -> str:
    if share is None:
        return ""
    direction = "higher" if share < 0 else "lower"
    return f"{bill} {percent(abs(share))} {direction}"


def _money(amount: Amount) -> str:
    """Format the cost, or "unknown" if no request was billed."""
    return money(amount) if amount.requests else "unknown"


def _tokens(amount: Amount) -> str:
    return f"{tokens(amount.tokens)} tokens"
