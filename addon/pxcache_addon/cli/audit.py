import os
from datetime import date, datetime
from functools import partial
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import check_format, csv_option, dir_option, json_option
from pxcache_addon.cli.output import note, print_csv, print_json, print_prose, print_tables, progress_bar, say
from pxcache_addon.cli.period import check_period, since_option, until_option
from pxcache_addon.offline.audit import opening, tables
from pxcache_addon.offline.audit.findings import BillChange, Findings, groups_as_json
from pxcache_addon.offline.audit.sampling import Pick, sample
from pxcache_addon.offline.audit.scanning import scan
from pxcache_addon.offline.audit.spending import GROUPINGS, LoggedSpending
from pxcache_addon.offline.audit.workers import Catalog, in_parallel
from pxcache_addon.offline.logs.finding import find_logs, usual_folders
from pxcache_addon.offline.logs.reading import AGENTS
from pxcache_addon.reporting.table import Styled
from pxcache_addon.storage.state import MODELS_FILE, TOOLS_FILE, State

_MOST_ROWS = 10
_USUAL_VIEWS = ("day", "project", "model", "session")
_CSV_COLUMNS = (
    *("by", "name", "requests", "usd", "input_usd", "output_usd", "lost_usd", "hit_rate"),
    *("fresh", "read", "written", "output", "unpriced", "agent", "project", "first", "last"),
)
_MOST_READERS = 3  # processes, since each takes memory
_BYTES_FOR_A_READER = 15_000_000  # less is read sooner than a process starts


@click.command("audit")
@click.argument("paths", metavar="[PATH]...", type=Path, nargs=-1)
@since_option
@until_option
@click.option(
    "--by",
    "views",
    type=click.Choice(GROUPINGS),
    multiple=True,
    help="Show every row of this view, in place of the usual tables. May be repeated.",
)
@click.option(
    "--html",
    "page",
    type=click.Path(dir_okay=False, path_type=Path),
    is_flag=False,
    flag_value="pxcache-audit.html",
    help="Also write a page with charts.  [default name: pxcache-audit.html]",
)
@click.option(
    "--sample",
    "most_requests",
    type=click.IntRange(min=0),
    default=5000,
    show_default=True,
    metavar="N",
    help="Above this many requests, simulate a sample of whole logs; 0 gives the recorded figures alone.",
)
@click.option("--subscription", is_flag=True, help="A subscription paid for all of it, so simulate no renewals.")
@json_option
@csv_option
@dir_option
def command(
    paths: tuple[Path, ...],
    since: float,
    until: float,
    views: tuple[str, ...],
    page: Path | None,
    most_requests: int,
    subscription: bool,
    as_json: bool,
    as_csv: bool,
    folder: Path | None,
) -> None:
    """Show what your coding agents spent, what cache misses cost, and what each profile would have saved.

    A PATH is a log of Claude Code, Codex, Gemini CLI, opencode or pi, or a folder to search. With none, the folders in
    which these agents keep their logs are searched. Nothing is changed and nothing is sent.
    """
    check_period(since, until)
    check_format(as_json, as_csv)
    if page:
        _check_page(page)
    catalog = _catalog(State(folder))
    spending = _read(paths, catalog, since, until)
    if as_csv:
        _print_records(spending, views or ("day",))
        if not page:
            return
    is_printed = bool(spending.shares) and not (as_json or as_csv)
    if is_printed:
        _print_recorded(spending, views)
    picks = sample(spending.shares, most_requests)
    subscriptions = {share.conversation for share in spending.shares} if subscription else spending.subscriptions
    changes = _simulate(picks, subscriptions, catalog) if most_requests else {}
    findings = Findings(spending, subscription or bool(subscriptions), picks, changes)
    if as_json:
        print_json(findings.as_json())
    elif is_printed:
        _print_what_if(findings)
    if page and spending.shares:
        from pxcache_addon.offline.audit.page import render  # which loads Jinja

        page.write_text(render(findings), encoding="utf-8")
        note(f"Wrote {page}")


def _check_page(page: Path) -> None:
    """Refuse a name that is a log's, as in `--html *.jsonl`, or that would fail after all the work."""
    if page.is_file() and page.stat().st_size and page.suffix.lower() not in (".html", ".htm"):
        raise Failure(f"--html would overwrite {page}; name a new file, or one that ends in .html")
    if not page.parent.is_dir():
        raise Failure(f"{page.parent}: no such folder")


def _catalog(state: State) -> Catalog:
    # Both tables are built once here, so that a fault in either is named by the command and not by a worker.
    state.models()
    state.tools()
    return Catalog(state.overrides(MODELS_FILE), state.overrides(TOOLS_FILE))


def _read(paths: tuple[Path, ...], catalog: Catalog, since: float, until: float) -> LoggedSpending:
    """Add up the logs, and name those that cannot be read. Fail only if they leave nothing to show."""
    spending = LoggedSpending(since, until)
    usual = usual_folders(os.environ, Path.home())
    logs = find_logs(paths or filter(os.path.exists, usual), spending.problems)
    file_sizes = {log.path: log.size for log in logs}
    processes = min(_MOST_READERS, sum(file_sizes.values()) // _BYTES_FOR_A_READER)
    with in_parallel(partial(scan, catalog), logs, processes) as results, progress_bar("Reading") as bar:
        scans = list(bar.track(results, len(logs)))
    spending.add_all(scans)
    if spending.problems and not (spending.shares or spending.outside_period):
        raise Failure("; ".join(spending.problems))
    for problem in spending.problems:
        note(problem)
    if spending.outside_period and not spending.shares:
        note(f"Found no request in that time, and {spending.outside_period:,} outside it.")
    elif not spending.shares:
        note(f"Found no request in a log of {AGENTS}. Looked in: {', '.join(map(str, paths or usual))}")
    return spending


def _simulate(picks: list[Pick], subscriptions: set[str], catalog: Catalog) -> dict[str, BillChange]:
    # These load mitmproxy and the engine, for which the recorded figures should not wait.
    from pxcache_addon.cli.assignments import profile_of
    from pxcache_addon.offline.audit.what_if import simulating
    from pxcache_core.steps.settings import PROFILES

    profiles = {name: profile_of(name, ()) for name in PROFILES}
    totals = dict.fromkeys(profiles, BillChange())
    with simulating(picks, profiles, subscriptions, catalog) as results, progress_bar("Simulating") as bar:
        task = bar.add_task("", total=sum(pick.share.requests for pick in picks))
        for changes in results:
            for name, change in changes.items():
                totals[name] += change
            bar.update(task, completed=max(total.requests for total in totals.values()))
    return totals


def _print_records(spending: LoggedSpending, views: tuple[str, ...]) -> None:
    records = []
    for view in views:
        for name, sums in groups_as_json(spending, view).items():
            times = {end: datetime.fromtimestamp(int(sums[end])) for end in ("first", "last") if sums.get(end)}
            records.append(sums | times | {"by": view, "name": date.fromisoformat(name) if view == "day" else name})
    print_csv(_CSV_COLUMNS, records)


def _print_recorded(spending: LoggedSpending, views: tuple[str, ...]) -> None:
    """Print all that needs no simulation."""
    changes = [f"  {number}. {change}" for number, change in enumerate(opening.changes(spending), 1)]
    print_prose(Styled(opening.spent(spending), "bold"), opening.avoidable(spending), *changes, "")
    if views:
        print_tables(*(tables.grouped(spending, view) for view in views))
        return
    groups = [tables.grouped(spending, view, _MOST_ROWS) for view in _USUAL_VIEWS]
    print_tables(tables.totals(spending), tables.causes(spending), tables.dearest_misses(spending), *groups)


def _print_what_if(findings: Findings) -> None:
    if findings.bills:
        say()
        print_tables(tables.profiles(findings.bills))
    print_prose("", *(Styled(remark, "dim") for remark in findings.remarks), "")
    answer = findings.opening
    if answer.saving:
        print_prose(Styled(answer.saving, "bold"))
    print_prose(answer.next_step)
    say("  ", Styled(answer.command, "bold"))
