import os
from functools import partial
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import dir_option, json_option
from pxcache_addon.cli.output import note, print_fields, print_json, print_table, progress_bar, say, styled
from pxcache_addon.offline.audit import tables
from pxcache_addon.offline.audit.catalog import Catalog
from pxcache_addon.offline.audit.findings import Findings
from pxcache_addon.offline.audit.recorded import Recorded
from pxcache_addon.offline.audit.sampling import Pick, sample
from pxcache_addon.offline.audit.scanning import scan
from pxcache_addon.offline.audit.what_if import Change, Job, simulate
from pxcache_addon.offline.audit.workers import in_parallel
from pxcache_addon.offline.logs.finding import find_logs, usual_folders
from pxcache_addon.offline.logs.reading import AGENTS
from pxcache_addon.storage.state import MODELS_FILE, TOOLS_FILE, State
from pxcache_core.steps.settings import PROFILES

_MOST_ROWS = 10
_MOST_READERS = 3  # processes, since each takes memory
_BYTES_FOR_A_READER = 30_000_000  # less is read sooner than a process starts
_REQUESTS_FOR_A_PROCESS = 200
_BYTES_FOR_A_REQUEST = 1_500_000  # on average; the time to simulate one grows with its size


@click.command("audit")
@click.argument("paths", metavar="[PATH]...", type=Path, nargs=-1)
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
    default=1000,
    show_default=True,
    metavar="N",
    help="Simulate at most this many requests; 0 gives the recorded figures alone.",
)
@click.option("--subscription", is_flag=True, help="A subscription paid for all of it, so simulate no renewals.")
@json_option
@dir_option
def command(
    paths: tuple[Path, ...],
    page: Path | None,
    most_requests: int,
    subscription: bool,
    as_json: bool,
    folder: Path | None,
) -> None:
    """Show what your coding agents spent, what cache misses cost, and what each profile would have saved.

    A PATH is a log of Claude Code, Codex, opencode or pi, or a folder to search. With none, the folders in which these
    agents keep their logs are searched. Nothing is changed and nothing is sent.
    """
    if page:
        _check_page(page)
    catalog = _catalog(State(folder))
    recorded = _read(paths, catalog)
    if recorded.shares and not as_json:
        _print_recorded(recorded)
    picks = sample(recorded.shares, most_requests)
    changes = _simulate(_jobs(picks, most_requests, recorded, subscription), catalog) if most_requests else {}
    findings = Findings(recorded, subscription or bool(recorded.subscriptions), picks, changes)
    if as_json:
        print_json(findings.as_json())
    elif recorded.shares:
        _print_what_if(findings)
    if page and recorded.shares:
        from pxcache_addon.offline.audit.page import render

        page.write_text(render(findings), encoding="utf-8")
        note(f"Wrote {page}")


def _check_page(page: Path) -> None:
    """Refuse a name that is a log's, as in `--html *.jsonl`, or that would fail after all the work."""
    if page.is_file() and page.stat().st_size and page.suffix.lower() not in (".html", ".htm"):
        raise Failure(f"--html would overwrite {page}; name a new file, or one that ends in .html")
    if not page.parent.is_dir():
        raise Failure(f"{page.parent}: no such folder")


def _catalog(state: State) -> Catalog:
    state.models(), state.tools()  # so that a fault in either is named here, and not in a worker
    return Catalog(state.overrides(MODELS_FILE), state.overrides(TOOLS_FILE))


def _read(paths: tuple[Path, ...], catalog: Catalog) -> Recorded:
    """Add up the logs, and name those that cannot be read. Fail only if they leave nothing to show."""
    recorded, usual = Recorded(), usual_folders(os.environ, Path.home())
    logs = find_logs(paths or filter(os.path.isdir, usual), recorded.problems)
    processes = min(_MOST_READERS, sum({log.path: log.size for log in logs}.values()) // _BYTES_FOR_A_READER)
    with progress_bar("Reading") as bar:
        advance = partial(bar.advance, bar.add_task("", total=len(logs)))
        for scanned in in_parallel(partial(scan, catalog), logs, processes, advance):
            recorded.add(scanned)
    if recorded.problems and not recorded.shares:
        raise Failure("; ".join(recorded.problems))
    for problem in recorded.problems:
        note(problem)
    if not recorded.shares:
        note(f"Found no request in a log of {AGENTS}. Looked in: {', '.join(map(str, paths or usual))}")
    return recorded


def _jobs(picks: list[Pick], most_requests: int, recorded: Recorded, subscription: bool) -> list[Job]:
    """Return a job for each log and profile. The longest go first, so that no core is left with one at the end."""
    from pxcache_addon.cli.assignments import profile_of  # which loads mitmproxy

    profiles = [profile_of(name, ()) for name in PROFILES]
    room = most_requests * _BYTES_FOR_A_REQUEST // max(sum(pick.requests for pick in picks), 1)
    return [
        Job(pick, profile, subscription or pick.share.conversation in recorded.subscriptions, room * pick.requests)
        for pick in sorted(picks, key=lambda pick: pick.requests, reverse=True)
        for profile in profiles
    ]


def _simulate(jobs: list[Job], catalog: Catalog) -> dict[str, Change]:
    changes, total = dict.fromkeys(PROFILES, Change()), sum(job.pick.requests for job in jobs)
    with progress_bar("Simulating") as bar:
        advance = partial(bar.advance, bar.add_task("", total=total))
        results = in_parallel(partial(simulate, catalog), jobs, total // _REQUESTS_FOR_A_PROCESS, advance)
        for job, change in zip(jobs, results, strict=True):
            changes[job.profile.settings.profile] += change
    return changes


def _print_recorded(recorded: Recorded) -> None:
    print_fields(tables.headline(recorded), tables.totals(recorded))
    for grouping in ("day", "project", "model"):
        _print(tables.spending(recorded, grouping, _MOST_ROWS))
    _print(tables.causes(recorded))
    _print(tables.dearest(recorded))


def _print_what_if(findings: Findings) -> None:
    _print(tables.profiles(findings.bills))
    say()
    for remark in findings.remarks:
        say(styled(remark, "dim"))


def _print(table: tables.Table) -> None:
    if table.rows:
        say()
        print_table(table.title, table.headings, [row.cells for row in table.rows], table.left)
