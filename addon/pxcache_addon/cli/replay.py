import time
from pathlib import Path

import click
from msgspec import structs

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import DEFAULT_MODEL, dir_option, json_option, set_option
from pxcache_addon.cli.output import note, print_json, print_prose, print_tables, progress_bar
from pxcache_addon.offline.recordings.reader import read_one_of_several
from pxcache_addon.offline.replay import DIRECT, Replay, in_time
from pxcache_addon.offline.runner import Lane
from pxcache_addon.reporting import words
from pxcache_addon.reporting.numbers import counted, percent, tokens
from pxcache_addon.reporting.summary import money
from pxcache_addon.reporting.table import Cell, Row, Styled, Table, gain
from pxcache_addon.storage.state import State
from pxcache_core.catalog.models import ModelTable
from pxcache_core.steps.settings import PROFILES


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
    from pxcache_addon.cli.assignments import profile_of  # which loads mitmproxy

    state = State(folder)
    models = state.models()
    chosen = {name: profile_of(name, assignments) for name in profiles or PROFILES if name != DIRECT}
    replay = Replay(chosen, models, state.tools(), model=model, fallback_model=DEFAULT_MODEL)
    total = _count(files, models)
    requests = in_time((read_one_of_several(file, models, note) for file in files), time.time())
    with progress_bar("Replaying") as bar:
        replay.play(bar.track(requests, total))
    if not replay.direct.sums.total.requests:
        raise Failure("; ".join(["found no LLM request to replay", *_left_out(replay)]))
    if as_json:
        print_json(replay.as_json())
    else:
        _print(replay)


def _count(files: tuple[Path, ...], models: ModelTable) -> int | None:
    """Count the requests, which finds a bad file early. Return None for a pipe, which cannot be reread."""
    rereadable = [path for path in files if str(path) != "-" and (path.is_file() or path.is_dir() or not path.exists())]
    count = sum(1 for path in rereadable for _ in read_one_of_several(path, models))
    if len(rereadable) < len(files):
        return None
    return count


def _print(replay: Replay) -> None:
    direct = replay.direct.sums
    models = ", ".join(direct.by("model"))
    conversations = counted(len(direct.by("conversation")), "conversation")
    bills = Table(
        f"{counted(direct.total.requests, 'request')} in {conversations} ({models})",
        [_row(replay, name, lane) for name, lane in replay.runner.lanes.items()],
        headings=("profile", "tokens", "hit rate", f"{words.SHORTENING}s", "input bill", "saved", words.PERCENT_SAVED),
        note=f"A {words.SHORTENING} rewrites old turns, and loses their cache once. {words.RANGE_EXPLAINED}",
    )
    meanings = Table(
        "What each profile does and gives up",
        [(name, words.PROFILE_SENTENCES[name]) for name in replay.runner.lanes if name != DIRECT],
    )
    misses = Table(
        "Misses without pxcache",
        [
            (words.cause_phrase(cause), f"{lost.requests:,}", tokens(lost.tokens), money(lost))
            for cause, lost in direct.causes.items()
        ],
        headings=("cause", "misses", "tokens", "lost"),
    )
    print_tables(bills, meanings, misses)
    print_prose("", *(Styled(remark, "dim") for remark in _remarks(replay)))


def _row(replay: Replay, name: str, lane: Lane) -> Row:
    total = lane.sums.total
    figures: list[Cell] = [
        tokens(total.billed.tokens),
        percent(total.hit_rate),
        f"{lane.epochs:,}",
        money(total.billed),
    ]
    if lane is replay.direct:
        return [f"{name} ({words.WITHOUT_PXCACHE})", *figures, "", ""]
    saved = replay.saved(lane)
    ratio = replay.bill_ratio(lane)
    if ratio is None:
        return [name, *figures, money(saved), ""]
    share = 1 - ratio
    amounts = money(saved)
    shares = percent(share)
    direct_usd = replay.direct.sums.total.billed.usd
    if saved.usd is not None and direct_usd and lane.extra_steps_usd:
        least = structs.replace(saved, usd=saved.usd - lane.extra_steps_usd)
        amounts = words.amount_range(money(least), amounts)
        shares = words.amount_range(percent(share - lane.extra_steps_usd / direct_usd), shares)
    return [name, *figures, gain(amounts, share), gain(shares, share)]


def _remarks(replay: Replay) -> list[str]:
    runner = replay.runner
    remarks = _left_out(replay)
    if runner.without_model:
        requests = counted(runner.without_model, "request")
        remarks.append(f"Taken to be {DEFAULT_MODEL}: {requests} with no model. See --model.")
    basis = "Estimates"
    if runner.with_usage:
        basis = f"Without pxcache, {counted(runner.with_usage, 'request')} cost as recorded. The rest are estimates"
    remarks.append(f"{basis}: tokens are counted locally, the cache is simulated, and no model ran.")
    return remarks


def _left_out(replay: Replay) -> list[str]:
    return [f"{counted(count, 'request')} left out: {reason}" for reason, count in replay.left_out.items()]
