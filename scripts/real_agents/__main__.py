"""Installs the agents, starts each trial in a namespace of its own, and prints what came of them."""

import json
import sys
import tempfile
from pathlib import Path

import click

from pxcache_addon.cli.output import note, print_tables, say
from pxcache_addon.reporting.numbers import percent
from pxcache_addon.reporting.table import Styled, Table

from . import samples
from .agents import AGENTS
from .installing import install
from .isolation import ROOT, require_programs, run_isolated
from .verdict import Verdict

_HEADINGS = (
    *("agent", "version", "profile", "requests", "direct", "billed", "saving", "reported"),
    *("epochs", "recalls", "misses"),
)
_JUDGED = [name for name, agent in AGENTS.items() if not agent.only_for_samples]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(AGENTS)))
@click.option("--profile", "profiles", multiple=True, default=("balanced", "max"), show_default=True)
@click.option(
    "--through",
    "way",
    type=click.Choice(["run", "mitmdump"]),
    default="run",
    show_default=True,
    help="Whether `pxcache run` starts the agent, or it is pointed at `mitmdump -s addon/pxcache.py`.",
)
@click.option(
    "--scratch",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    help="Keeps the agents and each trial's traffic. The traffic holds the agents' own prompts: do not publish it.",
)
@click.option("--samples", "keeps_logs", is_flag=True, help="Judge nothing, and renew the logs in tests/samples/logs.")
def main(names: tuple[str, ...], profiles: tuple[str, ...], way: str, scratch: Path | None, keeps_logs: bool) -> None:
    """Drive each agent named, or all, through pxcache. Needs Linux on x86-64 or ARM64, npm, git, unshare and ip."""
    require_programs()
    with tempfile.TemporaryDirectory(prefix="pxcache-agents-") as temporary:
        folder = scratch or Path(temporary)
        if keeps_logs:
            for name in names or samples.LOGS:
                for each in filter(None, (AGENTS[name].follows, name)):
                    install(AGENTS[each], folder)
                    _trial(each, "observe", way, folder)
                samples.keep(name, folder / f"{name}-observe", ROOT / "tests" / "samples" / "logs")
            return
        versions = {name: install(AGENTS[name], folder) for name in names or _JUDGED}
        verdicts = {(name, profile): _trial(name, profile, way, folder) for profile in profiles for name in versions}
    rows = [(name, versions[name], profile, *_figures(verdict)) for (name, profile), verdict in verdicts.items()]
    title = "The simulated input bill, in tokens weighted by price"
    print_tables(Table(title, list(rows), _HEADINGS, right=range(3, 10)))
    for (name, profile), verdict in verdicts.items():
        for fault in verdict.faults:
            say(Styled("FAILED", "bold red"), f" {name}, {profile}: {fault}")
    sys.exit(int(any(verdict.faults for verdict in verdicts.values())))


def _trial(name: str, profile: str, way: str, scratch: Path) -> Verdict:
    note(f"Running {name} with the {profile} profile")
    done = run_isolated(f"{__package__}.trial", [name, profile, way, str(scratch)], scratch / f"{name}-{profile}")
    if done.returncode:
        return Verdict(faults=[f"the trial ended with status {done.returncode}"])
    return Verdict(**json.loads(done.stdout))


def _figures(verdict: Verdict) -> list[str]:
    saving = 1 - verdict.billed / verdict.direct if verdict.direct else None
    bills = f"{verdict.direct:,.0f}", f"{verdict.billed:,.0f}", percent(saving), percent(verdict.reported_saving)
    return [
        str(verdict.requests),
        *bills,
        str(verdict.epochs),
        str(verdict.recalls),
        ", ".join(verdict.misses) or "none",
    ]


main(prog_name="scripts/real_agents/run")
