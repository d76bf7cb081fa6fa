import re
import time
from dataclasses import asdict
from datetime import datetime
from itertools import islice
from pathlib import Path

import click

from pxcache_addon.cli.options import dir_option, json_option
from pxcache_addon.cli.output import Cell, gain, print_fields, print_json, print_table, say, styled
from pxcache_addon.events import read_events
from pxcache_addon.state import state_folder
from pxcache_addon.summary import cause_of, counted, dollars, moment, money, percent, tokens
from pxcache_addon.totals import GROUPINGS, Amount, Report, Totals
from pxcache_core.diagnose.causes import ADVICE
from pxcache_core.jsonio import Json

_VIEWS = (*GROUPINGS, "cause")
_SPAN = re.compile(r"(\d{1,6}) ?([mhdw])")
_UNIT_SECONDS = {"m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_ADVICE = {str(cause): advice for cause, advice in ADVICE.items()}


def _start(_context: click.Context, _option: click.Parameter, since: str | None) -> float:
    if since is None:
        return float("-inf")
    if span := _SPAN.fullmatch(since):
        return time.time() - int(span[1]) * _UNIT_SECONDS[span[2]]
    try:
        return datetime.fromisoformat(since).timestamp()
    except (ValueError, OverflowError):
        raise click.BadParameter("give a date such as 2026-03-31, or a span such as 90m, 12h, 7d or 2w") from None


@click.command("report")
@click.option("--since", callback=_start, metavar="WHEN", help="Start at a date (2026-03-31) or a span ago (12h, 7d).")
@click.option("--by", "views", type=click.Choice(_VIEWS), multiple=True, help="Group only so. May be repeated.")
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="The most rows in each table.")
@json_option
@dir_option
def command(since: float, views: tuple[str, ...], top: int, as_json: bool, folder: Path | None) -> None:
    """Show the net saving on input, the hit rate and the dearest misses.

    The saving is what the clients' own requests would have been billed, with their own cache hits, less what was
    billed. A loss is negative.
    """
    folder, report = state_folder(folder), Report(most_misses=top)
    for event in read_events(folder):
        if event.time >= since:
            report.add(event)
    if as_json:
        print_json(_as_json(report, views or _VIEWS))
    elif report.first is None or report.last is None:
        say(f"No request has been logged in {folder}{' in that time' * (since > float('-inf'))}.")
    else:
        print_total(report.total, f"{moment(report.first)[:-3]} to {moment(report.last)[:-3]}")
        for view in views or _VIEWS:
            _print_misses(report, top) if view == "cause" else _print_groups(report.by(view), view, top)


def _as_json(report: Report, views: tuple[str, ...]) -> Json:
    groups = {
        f"by_{view}": {cause: asdict(lost) for cause, lost in report.causes.items()}
        if view == "cause"
        else {key: totals.as_json() for key, totals in report.by(view).items()}
        for view in views
    }
    span = {"first": report.first, "last": report.last}
    return span | report.total.as_json() | groups | {"dearest_misses": report.misses}


def print_total(total: Totals, span: str) -> None:
    saved, share, lost = total.saved, total.saved_share, total.lost
    of_direct = "" if share is None else f"bill {percent(abs(share))} {'higher' if share < 0 else 'lower'}"
    rows: list[tuple[Cell, ...]] = [
        ("net saving", gain(_money(saved), share), _tokens(saved), of_direct),
        *_parts(measured=total.saved_measured, estimated=total.saved_estimated),
        ("billed", _money(total.billed), _tokens(total.billed)),
        *_parts(reported=total.billed_reported, estimated=total.billed_estimated),
        ("direct", _money(total.direct), _tokens(total.direct), "without pxcache"),
        ("lost to misses", money(lost), _tokens(lost), counted(lost.requests, "miss"))
        if lost.requests
        else ("misses", "none"),
        ("hit rate", percent(total.hit_rate)),
    ]
    unbilled = total.requests - total.billed.requests - total.skipped
    asides = {"failed": total.failed, "passed on unread": total.skipped, "without a bill": unbilled}
    asides["to models without a price"] = total.billed.unpriced
    listed = ", ".join(f"{count:,} {what}" for what, count in asides.items() if count)
    print_fields(f"{counted(total.requests, 'request')}, {span}{f' ({listed})' if listed else ''}", rows)


def _parts(**parts: Amount) -> list[tuple[Cell, ...]]:
    return [
        tuple(
            styled(cell, "dim") for cell in (f"  {name}", money(part), _tokens(part), counted(part.requests, "request"))
        )
        for name, part in parts.items()
        if part.requests
    ]


def _print_groups(groups: dict[str, Totals], view: str, top: int) -> None:
    rows = [
        (
            *(key or "(none)", f"{totals.requests:,}", percent(totals.hit_rate), f"{totals.lost.requests:,}"),
            _money(totals.billed),
            gain(_money(totals.saved), totals.saved_share),
            gain(percent(totals.saved_share), totals.saved_share),
        )
        for key, totals in islice(groups.items(), top)
    ]
    say()
    headings = (view, "requests", "hit rate", "misses", "billed", "saved", "share")
    print_table(f"By {view}{_cut(len(groups), top)}", headings, rows)


def _print_misses(report: Report, top: int) -> None:
    if not report.misses:
        return
    causes = dict(islice(report.causes.items(), top))
    rows = [(cause, f"{lost.requests:,}", tokens(lost.tokens), money(lost)) for cause, lost in causes.items()]
    say()
    print_table(f"Misses by cause{_cut(len(report.causes), top)}", ("cause", "misses", "tokens", "lost"), rows)
    say()
    print_table(
        f"Dearest misses{_cut(report.total.lost.requests, top)}; `pxcache inspect ID` explains one",
        ("id", "time", "tokens", "lost", "cause"),
        [
            (
                *(missed.id, moment(missed.time)[5:-3], tokens(miss.lost_tokens), dollars(miss.lost_usd)),
                cause_of(miss),
            )
            for missed in report.misses
            for miss in [missed.miss]
        ],
        left=(0, 1, 4),
    )
    say()
    print_fields("Advice", [(cause, _ADVICE[cause]) for cause in causes])


def _cut(count: int, top: int) -> str:
    return f" ({top} of {count:,})" if count > top else ""


def _money(amount: Amount) -> str:
    """Without a single bill, nothing is known."""
    return money(amount) if amount.requests else "unknown"


def _tokens(amount: Amount) -> str:
    return f"{tokens(amount.tokens)} tokens"
