import time
from dataclasses import asdict
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.assignments import profile_of
from pxcache_addon.cli.options import DEFAULT_MODEL, dir_option, json_option, set_option
from pxcache_addon.cli.output import Cell, gain, print_json, print_table, progress_bar, say, styled
from pxcache_addon.offline.lane import Lane
from pxcache_addon.offline.recordings import read_recording
from pxcache_addon.offline.replaying import Replay, in_time
from pxcache_addon.reporting.summary import counted, dollars, money, percent, tokens
from pxcache_addon.storage.state import State
from pxcache_core.catalog.models import ModelTable
from pxcache_core.prompt.jsonio import Json
from pxcache_core.steps.settings import PROFILES

_DIRECT = "observe"
_OTHERS = [name for name in PROFILES if name != _DIRECT]


@click.command("replay")
@click.argument("files", metavar="FILE...", type=Path, nargs=-1, required=True)
@click.option(
    "--profile",
    "profiles",
    type=click.Choice(list(PROFILES)),
    multiple=True,
    help="Replay only this one. May be repeated.",
)
@click.option("--model", default="", help="Replay every request as if it went to this model.")
@set_option
@json_option
@dir_option
def command(
    files: tuple[Path, ...],
    profiles: tuple[str, ...],
    model: str,
    assignments: tuple[str, ...],
    as_json: bool,
    folder: Path | None,
) -> None:
    """Work out what each profile would have cost on recorded traffic. Nothing is sent and nothing is stored.

    A FILE is a mitmproxy flow file, a HAR file, JSON Lines of request bodies, a conversation, or an agent's log or
    a folder of them, gzipped or not; - is standard input.
    """
    state = State(folder)
    models = state.models()
    settings = {name: profile_of(name, assignments) for name in profiles or _OTHERS if name != _DIRECT}
    replay = Replay(settings, models, state.tools(), model=model, fallback_model=DEFAULT_MODEL)
    total = _count(files, models)
    with progress_bar("Replaying") as bar:
        for recorded, at in bar.track(in_time((read_recording(file, models) for file in files), time.time()), total):
            replay.send(recorded, at)
    replay.finish()
    if not replay.direct.report.total.requests:
        raise Failure("; ".join(["found no LLM request to replay", *_left_out(replay)]))
    lanes = {_DIRECT: replay.direct} | replay.lanes
    print_json(_as_json(replay, lanes)) if as_json else _print(replay, lanes)


def _count(files: tuple[Path, ...], models: ModelTable) -> int | None:
    """Count the requests, which finds a bad file early. Return None for a pipe, which cannot be reread."""
    rereadable = [path for path in files if str(path) != "-" and (path.is_file() or path.is_dir() or not path.exists())]
    count = sum(1 for path in rereadable for _ in read_recording(path, models))
    return count if len(rereadable) == len(files) else None


def _as_json(replay: Replay, lanes: dict[str, Lane]) -> Json:
    return {
        "requests": replay.direct.report.total.requests,
        "models": list(replay.direct.report.by("model")),
        "without_model": replay.without_model,
        "with_usage": replay.anchored,
        "left_out": dict(replay.left_out),
        "profiles": {
            name: {
                "bill_ratio": replay.bill_ratio(lane),
                "hit_rate": lane.report.total.hit_rate,
                "billed": asdict(lane.report.total.billed),
                "saved": asdict(replay.saved(lane)),
                "epochs": lane.epochs,
                "renewals": asdict(lane.report.total.renewals),
                "rereads_usd": lane.rereads_usd,
                "misses": {cause: asdict(lost) for cause, lost in lane.report.causes.items()},
            }
            for name, lane in lanes.items()
        },
    }


def _print(replay: Replay, lanes: dict[str, Lane]) -> None:
    direct = replay.direct.report
    models = ", ".join(direct.by("model"))
    conversations = counted(len(direct.by("conversation")), "conversation")
    print_table(
        f"{counted(direct.total.requests, 'request')} in {conversations} ({models})",
        ("profile", "tokens", "hit rate", "epochs", "input bill", "saved", "of direct", "re-reads"),
        [_row(replay, name, lane) for name, lane in lanes.items()],
    )
    if causes := direct.causes:
        rows = [(cause, f"{lost.requests:,}", tokens(lost.tokens), money(lost)) for cause, lost in causes.items()]
        say()
        print_table("Misses without pxcache", ("cause", "misses", "tokens", "lost"), rows)
    remarks = _left_out(replay)
    if replay.without_model:
        remarks.append(
            f"Taken to be {DEFAULT_MODEL}: {counted(replay.without_model, 'request')} with no model. See --model."
        )
    say()
    if replay.anchored:
        basis = f"The direct bill of {counted(replay.anchored, 'request')} is as recorded. The rest are estimates"
    else:
        basis = "Estimates"
    for remark in (*remarks, f"{basis}: tokens are counted locally, the cache is simulated, and no model ran."):
        say(styled(remark, "dim"))


def _row(replay: Replay, name: str, lane: Lane) -> tuple[Cell, ...]:
    total, ratio = lane.report.total, replay.bill_ratio(lane)
    figures = tokens(total.billed.tokens), percent(total.hit_rate), f"{lane.epochs:,}", money(total.billed)
    if lane is replay.direct:
        return f"{name} (direct)", *figures, "", "", ""
    share = None if ratio is None else 1 - ratio
    saving = gain(money(replay.saved(lane)), share), gain("" if ratio is None else f"{ratio:.2f}", share)
    return name, *figures, *saving, dollars(lane.rereads_usd) if lane.rereads_usd else ""


def _left_out(replay: Replay) -> list[str]:
    return [f"{counted(count, 'request')} left out: {reason}" for reason, count in replay.left_out.items()]
