"""`pxcache report`: its options, and its figures as JSON and CSV. `reporting.report_tables` has its tables."""

import math
import re
from collections.abc import Iterator, Sequence
from datetime import date
from operator import attrgetter
from pathlib import Path

import click

from pxcache_addon.cli.options import check_format, csv_option, dir_option, json_option, store_option
from pxcache_addon.cli.output import note, print_csv, print_json, print_tables, say, show_import
from pxcache_addon.cli.period import check_period, since_option, until_option
from pxcache_addon.reporting import proof, report_tables
from pxcache_addon.reporting.figures import Figures, Missed
from pxcache_addon.reporting.numbers import moment
from pxcache_addon.reporting.spreadsheet import Record
from pxcache_addon.reporting.table import Table
from pxcache_addon.reporting.tags import parse_filter
from pxcache_addon.reporting.unused_tools import Toolsets, ways_to_omit
from pxcache_addon.storage.history_view import GROUPINGS, Selection, View
from pxcache_addon.storage.opening import open_history, open_logs
from pxcache_addon.storage.projects import figures_by_project
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.prompt.jsonio import Json

_USUAL_VIEWS = (*GROUPINGS, "cause")
_VIEWS = (*_USUAL_VIEWS, "project")  # a project's name is prompt text, which is shown only on request
_CSV_FIGURES = {
    "requests": "requests",
    "failed": "failed",
    "input_tokens": "billed.tokens",
    "cache_read_tokens": "read_tokens",
    "cache_written_tokens": "written_tokens",
    "output_tokens": "output.tokens",
    "hit_rate": "hit_rate",
    "usd": "whole_bill_usd",
    "input_usd": "billed.usd",
    "output_usd": "output.usd",
    "input_usd_without_pxcache": "direct.usd",
    "saved_usd": "saved.usd",
    "misses": "lost.requests",
    "lost_usd": "lost.usd",
    "unpriced_requests": "billed.unpriced",
}
_CSV_COLUMNS = ("by", "name", *_CSV_FIGURES)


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
@since_option
@until_option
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
@csv_option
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
    as_csv: bool,
    folder: Path | None,
    store: StoreUrl | None,
) -> None:
    """Show the net saving, the hit rate and the dearest misses, from the history or from the event logs given.

    The saving is what the clients' own requests would have been billed, with their own cache hits, less what was
    billed. A loss is negative.
    """
    check_period(since, until)
    check_format(as_json, as_csv)
    state = State(folder, store)
    selection = Selection(since, until, tenant, tags)
    top = min(top, 2**31)
    toolsets = state.tools().toolsets
    source = open_logs(logs, show_import, note) if logs else open_history(state, show_import, note)
    with source as history, history.reading(selection) as view:
        total = view.total()
        if as_csv:
            records = [record for asked in views or ["day"] for record in _records(view, state, total, asked)]
            print_csv(_CSV_COLUMNS, records)
        elif as_json:
            print_json(_as_json(view, state, total, views or _USUAL_VIEWS, top, toolsets))
        elif total.first is None or total.last is None:
            place = ", ".join(map(str, logs)) or state.place
            say(f"No request has been logged in {place}{_in_words(selection)}.")
        else:
            print_total(total, f"{moment(total.first)[:-3]} to {moment(total.last)[:-3]}")
            _print_details(view, state, total, views, top)
            if not views:
                _print_unused_tools(view, top, toolsets)


def print_total(total: Figures, span: str) -> None:
    print_tables(report_tables.total_table(total, span))


def _in_words(selection: Selection) -> str:
    words = ""
    if math.isfinite(selection.since) or math.isfinite(selection.until):
        words += " in that time"
    if selection.tenant is not None:
        words += f" for the tenant {selection.tenant!r}"
    if selection.tags:
        words += f" with {' and '.join(selection.tags)}"
    return words


def _groups(view: View, state: State, asked: str) -> dict[str, Figures]:
    if asked == "project":
        return figures_by_project(view, state)
    by, _, tag_name = asked.partition(":")
    return view.groups(by, name=tag_name or None)


def _records(view: View, state: State, total: Figures, asked: str) -> Iterator[Record]:
    """Yield the rows of one view for a spreadsheet. A cause has only the figures of its misses."""
    if asked == "cause":
        for cause, lost in total.causes.items():
            yield {"by": asked, "name": cause, "misses": lost.requests, "lost_usd": lost.usd}
        return
    for name, figures in _groups(view, state, asked).items():
        record = {column: attrgetter(figure)(figures) for column, figure in _CSV_FIGURES.items()}
        yield record | {"by": asked, "name": date.fromisoformat(name) if asked == "day" else name}


def _as_json(view: View, state: State, total: Figures, views: Sequence[str], top: int, toolsets: Toolsets) -> Json:
    report = {"first": total.first, "last": total.last} | total.as_json()
    for asked in views:
        groups = total.causes if asked == "cause" else _groups(view, state, asked)
        report[f"by_{asked}"] = {name: group.as_json() for name, group in groups.items()}
    holdout = view.holdout()
    shadow = view.shadow()
    return report | {
        "holdout": {"conversations": holdout.conversations, "per_typed_turn": holdout.comparisons},
        "shadow": {"by_step": shadow.by_step, "unchecked": dict(shadow.unchecked)},
        "quota": view.quotas(),
        "unused_tools": view.unused_tools(toolsets),
        "dearest_misses": _dearest_misses(view, top),
    }


def _dearest_misses(view: View, top: int) -> list[Missed]:
    return [Missed.of(event, event.miss) for event in view.misses(top) if event.miss]


def _print_details(view: View, state: State, total: Figures, views: Sequence[str], top: int) -> None:
    shadow = view.shadow()
    _print_each(
        report_tables.quota_table(view.quotas()),
        proof.holdout_table(view.holdout()),
        proof.shadow_table(shadow),
        proof.unchecked_table(shadow),
    )
    for by in views or _USUAL_VIEWS:
        if by == "cause":
            _print_each(*report_tables.miss_tables(total, _dearest_misses(view, top), top))
        elif by == "project":
            _print_each(report_tables.project_table(figures_by_project(view, state), top))
        else:
            _print_groups(view, by, top, is_asked_for=bool(views))


def _print_unused_tools(view: View, top: int, toolsets: Toolsets) -> None:
    unused = view.unused_tools(toolsets)
    _print_each(report_tables.unused_tools_table(unused, top))
    for instruction, line in ways_to_omit(unused[:top], toolsets):
        say(instruction)
        say(f"  {line}")


def _print_groups(view: View, asked: str, top: int, *, is_asked_for: bool) -> None:
    by, _, tag_name = asked.partition(":")
    groups, left_out = _first_groups(view, by, tag_name or None, top)
    if by in ("tenant", "tag") and not is_asked_for and not any(groups):
        return
    if groups:
        _print_each(report_tables.group_table(by, left_out, groups, top))
        return
    say()
    say(f"No request has the tag {tag_name}." if tag_name else "No request has a tag.")


def _first_groups(view: View, by: str, tag_name: str | None, top: int) -> tuple[dict[str, Figures], str]:
    """Return at least the first `top` groups, and the words for those left out. Models and tenants are few."""
    if by == "day":
        days = view.groups(by, top + 1)
        return days, f" (the latest {top})" if len(days) > top else ""
    if by == "conversation":
        return view.groups(by, top), report_tables.shown_of(view.count_conversations(), top)
    if by == "tag":
        return view.groups(by, top, tag_name), report_tables.shown_of(view.count_tags(tag_name), top)
    groups = view.groups(by)
    return groups, report_tables.shown_of(len(groups), top)


def _print_each(*tables: Table | None) -> None:
    for table in tables:
        if table and table.rows:
            say()
            print_tables(table)
