"""`pxcache legibility`: measures how exactly a model reads pages."""

import os
import random
from pathlib import Path

import click

from pxcache_addon.cli.options import base_url_option, dir_option, json_option, key_env_option
from pxcache_addon.cli.output import print_json, print_tables, progress_bar, say
from pxcache_addon.providers.calling import call
from pxcache_addon.providers.endpoints import WIRES, find_endpoint
from pxcache_addon.providers.legibility import FONTS, Score, Sheet, densest_passing, measure, request_body, table_entry
from pxcache_addon.reporting.numbers import percent
from pxcache_addon.reporting.table import Cell, Styled, Table, gain
from pxcache_addon.storage.state import MODELS_FILE, State
from pxcache_core.prompt.jsonio import Json, dumps
from pxcache_core.prompt.usage import Reply


@click.command("legibility")
@click.option("--model", required=True, help="The model's id, as its API spells it.")
@click.option(
    "--pages",
    type=click.IntRange(1),
    default=3,
    show_default=True,
    help="Requests for each style; each asks for ten strings.",
)
@click.option(
    "--min-recall",
    type=click.FloatRange(0, 1),
    default=0.9,
    show_default=True,
    help="The part of the answers that must be exact, from 0 to 1.",
)
@click.option("--seed", type=int, help="Draw the same strings as another run with this seed.")
@click.option(
    "--format", "wire_format", type=click.Choice(list(WIRES)), help="The wire format, if not the vendor's usual one."
)
@base_url_option
@key_env_option
@json_option
@dir_option
@click.pass_context
def command(
    context: click.Context,
    model: str,
    pages: int,
    min_recall: float,
    seed: int | None,
    wire_format: str | None,
    base_url: str,
    key_variable: str,
    as_json: bool,
    folder: Path | None,
) -> None:
    """Measure how exactly a model reads random strings at each page style, and print the entry that enables the best.

    This sends billed requests, with the key in the vendor's usual variable, such as ANTHROPIC_API_KEY. The exit status
    is 1 if no style passes.
    """
    state = State(folder)
    endpoint = find_endpoint(
        model, os.environ, wire_format=wire_format or "", base_url=base_url, key_variable=key_variable
    )
    rules = state.models().find(endpoint.host, model)
    with progress_bar("Reading pages") as bar:
        task = bar.add_task("", total=pages * len(FONTS))

        def ask(sheet: Sheet) -> Reply:
            answer = call(endpoint, dumps(request_body(sheet, model, endpoint.wire)))
            answer.check(endpoint, quote=True)
            bar.advance(task)
            return answer.reply

        scores = measure(rules, pages, random.Random(seed), ask)
    best = densest_passing(scores, min_recall)
    entry = table_entry(rules, best) if best else None
    if as_json:
        print_json({"model": model, "styles": list(map(_as_json, scores)), "font": best and best.font, "entry": entry})
    else:
        _print(f"{model} at {endpoint.host}", scores, min_recall)
        _advise(entry, min_recall, state.folder / MODELS_FILE)
    context.exit(0 if best else 1)


def _as_json(score: Score) -> Json:
    names = ("font", "asked", "exact", "recall", "refusals", "page_chars", "page_tokens")
    return {name: getattr(score, name) for name in names}


def _print(title: str, scores: list[Score], min_recall: float) -> None:
    headings = ("style", "exact", "recall", "refusals", "chars a page", "tokens a page")
    print_tables(Table(title, [_row(score, min_recall) for score in scores], headings))
    say()


def _row(score: Score, min_recall: float) -> tuple[Cell, ...]:
    return (
        score.font,
        f"{score.exact} of {score.asked}",
        gain(percent(score.recall), 1 if score.recall >= min_recall else -1),
        str(score.refusals),
        f"{score.page_chars:,}",
        "unknown" if score.page_tokens is None else f"{score.page_tokens:,}",
    )


def _advise(entry: str | None, min_recall: float, table: Path) -> None:
    if entry is None:
        say(f"No style reached {percent(min_recall)}: keep this model on text.")
        return
    say(f"To have this model get pages in this style, put this in {table}:")
    say()
    for line in entry.split("\n"):
        say(Styled(line, "cyan"))
