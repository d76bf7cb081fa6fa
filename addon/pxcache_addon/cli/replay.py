import time
from dataclasses import asdict
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.assignments import settings_of
from pxcache_addon.cli.options import DEFAULT_MODEL, dir_option, json_option, set_option
from pxcache_addon.cli.output import Cell, gain, print_json, print_table, progress_bar, say, styled
from pxcache_addon.recordings import read_recording
from pxcache_addon.replaying import Lane, Replay, in_time
from pxcache_addon.state import State
from pxcache_addon.summary import counted, money, percent, tokens
from pxcache_core.jsonio import Json
from pxcache_core.settings import PROFILES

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

    A FILE is a mitmproxy flow file, a HAR file, JSON Lines of request bodies, a Claude Code transcript or a
    conversation, gzipped or not; - is standard input.
    """
    state = State(folder)
    settings = {name: settings_of(name, assignments) for name in profiles or _OTHERS if name != _DIRECT}
    replay = Replay(settings, state.models(), state.tools(), model=model, fallback_model=DEFAULT_MODEL)
    total = _count(files)
    with progress_bar("Replaying") as bar:
        for recorded, at in bar.track(in_time(map(read_recording, files), time.time()), total):
            replay.send(recorded, at)
    if not replay.direct.report.total.requests:
        raise Failure("; ".join(["found no LLM request to replay", *_left_out(replay)]))
    lanes = {_DIRECT: replay.direct} | replay.lanes
    print_json(_as_json(replay, lanes)) if as_json else _print(replay, lanes)


def _count(files: tuple[Path, ...]) -> int | None:
    """A first reading finds a bad file before the slow work starts. A pipe can be read only once."""
    rereadable = [path for path in files if str(path) != "-" and (path.is_file() or path.is_dir() or not path.exists())]
    count = sum(1 for path in rereadable for _ in read_recording(path))
    return count if len(rereadable) == len(files) else None


def _as_json(replay: Replay, lanes: dict[str, Lane]) -> Json:
    return {
        "requests": replay.direct.report.total.requests,
        "models": list(replay.direct.report.by("model")),
        "without_model": replay.without_model,
        "left_out": dict(replay.left_out),
        "profiles": {
            name: {
                "bill_ratio": replay.bill_ratio(lane),
                "hit_rate": lane.report.total.hit_rate,
                "billed": asdict(lane.report.total.billed),
                "saved": asdict(replay.saved(lane)),
                "epochs": lane.epochs,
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
        ("profile", "tokens", "hit rate", "epochs", "input bill", "saved", "of direct"),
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
    for remark in (*remarks, "Estimates: tokens are counted locally, the cache is simulated, and no model ran."):
        say(styled(remark, "dim"))


def _row(replay: Replay, name: str, lane: Lane) -> tuple[Cell, ...]:
    total, ratio = lane.report.total, replay.bill_ratio(lane)
    figures = tokens(total.billed.tokens), percent(total.hit_rate), f"{lane.epochs:,}", money(total.billed)
    if lane is replay.direct:
        return f"{name} (direct)", *figures, "", ""
    share = None if ratio is None else 1 - ratio
    return name, *figures, gain(money(replay.saved(lane)), share), gain("" if ratio is None else f"{ratio:.2f}", share)


def _left_out(replay: Replay) -> list[str]:
    return [f"{counted(count, 'request')} left out: {reason}" for reason, count in replay.left_out.items()]
