import math
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import click

from pxcache_addon.cli.options import dir_option, json_option, store_option
from pxcache_addon.cli.output import Cell, console, gain, note, print_fields, print_json, print_table, say, styled
from pxcache_addon.cli.proof import print_proof, proof_json
from pxcache_addon.cli.report_sections import print_quota, print_unused_tools, sections_json
from pxcache_addon.history import opening
from pxcache_addon.history.selection import Selection, parse_time
from pxcache_addon.history.view import GROUPINGS, View
from pxcache_addon.reporting.summary import cause_of, counted, dollars, moment, money, percent, tokens
from pxcache_addon.reporting.tags import parse_filter
from pxcache_addon.reporting.totals import Amount, Missed, Totals
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.diagnostics.causes import ADVICE
from pxcache_core.prompt.jsonio import Json

_VIEWS = (*GROUPINGS, "cause")
_ADVICE = {str(cause): advice for cause, advice in ADVICE.items()}


def _time(_context: click.Context, option: click.Parameter, text: str | None) -> float:
    if text is None:
        return -math.inf if option.name == "since" else math.inf
    try:
        return parse_time(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _tags(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    try:
        return tuple(dict.fromkeys(tag for listed in given for tag in parse_filter(listed)))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _views(_context: click.Context, _option: click.Parameter, given: tuple[str, ...]) -> tuple[str, ...]:
    for view in given:
        if view not in _VIEWS and not re.fullmatch("tag:[^,=]+", view):
            raise click.BadParameter(f"{view!r} is not one of {', '.join(_VIEWS)}, or tag:NAME")
    return given


@click.command("report")
@click.argument("logs", metavar="[LOG]...", nargs=-1, type=click.Path(exists=True, path_type=Path))
@click.option("--since", callback=_time, metavar="WHEN", help="Start at a date (2026-03-31) or a span ago (12h, 7d).")
@click.option("--until", callback=_time, metavar="WHEN", help="End before a date or a span ago.")
@click.option("--tag", "tags", callback=_tags, multiple=True, metavar="NAME=VALUE", help="Only with this tag.")
@click.option("--tenant", metavar="NAME", help="Only this tenant's requests.")
@click.option(
    "--by",
    "views",
    callback=_views,
    multiple=True,
    metavar="VIEW",
    help=f"Group only by {', '.join(_VIEWS)}, or tag:NAME for one tag's values. May be repeated.",
)
@click.option("--top", type=click.IntRange(1), default=10, show_default=True, help="The most rows in each table.")
@json_option
@dir_option
@store_option
def command(
    logs: tuple[Path, ...],
    since: float,
    until: float,
    tags: tuple[str, ...],
    tenant: str | None,
    views: tuple[str, ...],
    top: int,
    as_json: bool,
    folder: Path | None,
    store: StoreUrl | None,
) -> None:
    """Show the net saving, the hit rate and the dearest misses, from the history or from the event logs given.

    The saving is what the clients' own requests would have been billed, with their own cache hits, less what was
    billed. A loss is negative.
    """
    if since >= until:
        raise click.UsageError("--since must be earlier than --until")
    state, selection, top = State(folder, store), Selection(since, until, tenant, tags), min(top, 2**31)
    source = opening.of_logs(logs, _import) if logs else opening.of_state(state, _import, note)
    with source as history, history.reading(selection) as view:
        total = view.total()
        if as_json:
            print_json(_as_json(view, total, views or _VIEWS, top))
        elif total.first is None or total.last is None:
            say(f"No request has been logged in {', '.join(map(str, logs or [state.place]))}{_in_words(selection)}.")
        else:
            print_total(total, f"{moment(total.first)[:-3]} to {moment(total.last)[:-3]}")
            print_quota(view)
            print_proof(view.holdout(), view.shadow())
            for by in views or _VIEWS:
                _print_misses(view, total, top) if by == "cause" else _print_groups(view, by, top, bool(views))
            if not views:
                print_unused_tools(view, top)


def _import(batches: Iterator[int]) -> None:
    """Run an import of event logs, and show a terminal how far a long one has come."""
    if (added := next(batches, None)) is not None:
        with console(stderr=True).status("Reading the event log") as status:
            for more in batches:
                added += more
                status.update(f"Reading the event log: {counted(added, 'new event')}")


def _in_words(selection: Selection) -> str:
    conditions = {
        " in that time": math.isfinite(selection.since) or math.isfinite(selection.until),
        f" for the tenant {selection.tenant!r}": selection.tenant is not None,
        f" with {' and '.join(selection.tags)}": bool(selection.tags),
    }
    return "".join(words for words, applies in conditions.items() if applies)


def _as_json(view: View, total: Totals, views: tuple[str, ...], top: int) -> Json:
    groups = {f"by_{by}": {key: each.as_json() for key, each in _groups(view, total, by).items()} for by in views}
    span, proof = {"first": total.first, "last": total.last}, proof_json(view.holdout(), view.shadow())
    return (
        span | total.as_json() | groups | proof | sections_json(view) | {"dearest_misses": _dearest_misses(view, top)}
    )


def _groups(view: View, total: Totals, by: str) -> Mapping[str, Totals | Amount]:
    by, _, name = by.partition(":")
    return total.causes if by == "cause" else view.groups(by, name=name or None)


def _dearest_misses(view: View, top: int) -> list[Missed]:
    return [Missed.of(event, event.miss) for event in view.misses(top) if event.miss]


def print_total(total: Totals, span: str) -> None:
    saved, share, lost = total.saved, total.saved_share, total.lost
    rows: list[tuple[Cell, ...]] = [
        ("net saving", gain(_money(saved), share), _tokens(saved), _change("input bill", share)),
        *_parts(measured=total.saved_measured, estimated=total.saved_estimated),
        *_rereads(total),
        ("billed", _money(total.billed), _tokens(total.billed)),
        *_parts(reported=total.billed_reported, estimated=total.billed_estimated),
        *_parts(**{"for shadow checks": total.shadow_checks}),
        ("direct", _money(total.direct), _tokens(total.direct), "without pxcache"),
        *_output(total),
        ("lost to misses", money(lost), _tokens(lost), counted(lost.requests, "miss"))
        if lost.requests
        else ("misses", "none"),
        *_epochs(total.epochs),
        *_renewals(total),
        ("hit rate", percent(total.hit_rate)),
    ]
    unbilled = total.requests - total.billed.requests - total.skipped
    asides = {"failed": total.failed, "passed on unread": total.skipped, "without a bill": unbilled}
    asides["to models without a price"] = total.billed.unpriced
    listed = ", ".join(f"{count:,} {what}" for what, count in asides.items() if count)
    print_fields(f"{counted(total.requests, 'request')}, {span}{f' ({listed})' if listed else ''}", rows)


def _change(bill: str, share: float | None) -> str:
    return "" if share is None else f"{bill} {percent(abs(share))} {'higher' if share < 0 else 'lower'}"


def _output(total: Totals) -> list[tuple[Cell, ...]]:
    if not total.output.requests:
        return []
    whole, share = total.billed + total.output, total.saved_share_of_whole
    known = total.output.requests - total.output.unpriced
    scope = f", on the {counted(known, 'request')} with an output price" * (0 < known < total.billed.requests)
    return [
        ("output", money(total.output), _tokens(total.output)),
        ("input and output", money(whole), _tokens(whole), _change("whole bill", share) + scope),
    ]


def _epochs(cost: Amount) -> list[tuple[Cell, ...]]:
    return [("spent on epochs", money(cost), _tokens(cost), "part of the net saving")] if cost.requests else []


def _renewals(total: Totals) -> list[tuple[Cell, ...]]:
    if not (total.renewals.requests or total.recovered.requests):
        return []
    net = total.renewals_net_usd
    summary = ("renewals, net", gain(dollars(net), net), "", "part of the net saving")
    return [summary, *_parts(spent=total.renewals, recovered=total.recovered)]


def _rereads(total: Totals) -> list[tuple[Cell, ...]]:
    rows: list[tuple[Cell, ...]] = [
        (f"re-reads after {step}", money(charge), _tokens(charge), counted(charge.requests, "result"))
        for step, charge in sorted(total.rereads.items())
    ]
    left = total.saved_after_rereads_usd
    return [*rows, ("saving less re-reads", gain(dollars(left), left))] if rows else []


def _parts(**parts: Amount) -> list[tuple[Cell, ...]]:
    return [
        tuple(
            styled(cell, "dim") for cell in (f"  {name}", money(part), _tokens(part), counted(part.requests, "request"))
        )
        for name, part in parts.items()
        if part.requests
    ]


def _print_groups(view: View, by: str, top: int, is_asked_for: bool) -> None:
    by, _, name = by.partition(":")
    groups, cut = _first_groups(view, by, name or None, top)
    if by in ("tenant", "tag") and not (is_asked_for or any(groups)):
        return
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
    headings = (by, "requests", "hit rate", "misses", "billed", "saved", "share")
    if rows:
        print_table(f"By {by}{cut}", headings, rows)
    else:
        say(f"No request has {f'the tag {name}' if name else 'a tag'}.")


def _first_groups(view: View, by: str, name: str | None, top: int) -> tuple[dict[str, Totals], str]:
    """Return at least the first `top` groups, and the words for those left out. Models and tenants are few."""
    if by == "day":
        days = view.groups(by, top + 1)
        return days, f" (the latest {top})" * (len(days) > top)
    if by in ("conversation", "tag"):
        count = view.count_tags(name) if by == "tag" else view.count_conversations()
        return view.groups(by, top, name), _cut(count, top)
    groups = view.groups(by)
    return groups, _cut(len(groups), top)


def _print_misses(view: View, total: Totals, top: int) -> None:
    if not total.causes:
        return
    causes = dict(islice(total.causes.items(), top))
    rows = [(cause, f"{lost.requests:,}", tokens(lost.tokens), money(lost)) for cause, lost in causes.items()]
    say()
    print_table(f"Misses by cause{_cut(len(total.causes), top)}", ("cause", "misses", "tokens", "lost"), rows)
    say()
    print_table(
        f"Dearest misses{_cut(total.lost.requests, top)}; `pxcache inspect ID` explains one",
        ("id", "time", "tokens", "lost", "cause"),
        [
            (
                *(missed.id, moment(missed.time)[5:-3], tokens(miss.lost_tokens), dollars(miss.lost_usd)),
                cause_of(miss),
            )
            for missed in _dearest_misses(view, top)
            for miss in [missed.miss]
        ],
        left=(0, 1, 4),
    )
    say()
    print_fields("Advice", [(cause, _ADVICE[cause]) for cause in causes])


def _cut(count: int, top: int) -> str:
    return f" ({top} of {count:,})" if count > top else ""


def _money(amount: Amount) -> str:
    """Format the cost, or "unknown" if no request was billed."""
    return money(amount) if amount.requests else "unknown"


def _tokens(amount: Amount) -> str:
    return f"{tokens(amount.tokens)} tokens"
