"""`pxcache warmup`: writes a request's tools and system prompt into the provider's cache."""

import os
import re
import time
from contextlib import closing
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.assignments import settings_of
from pxcache_addon.cli.options import (
    base_url_option,
    dir_option,
    json_option,
    key_env_option,
    set_option,
    show_text_option,
    store_option,
)
from pxcache_addon.cli.output import note, print_json, print_tables
from pxcache_addon.files.reading import UnreadableFile, name_of, read_json
from pxcache_addon.providers.calling import call
from pxcache_addon.providers.endpoints import find_endpoint
from pxcache_addon.reporting.numbers import dollars
from pxcache_addon.reporting.table import Table, labelled
from pxcache_addon.storage.history import HistoryError
from pxcache_addon.storage.opening import history_of
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core import formats
from pxcache_core.catalog.models import CacheRules
from pxcache_core.conversation.request import Request
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.own_requests.request import OwnRequest, billed_usd
from pxcache_core.own_requests.warm_up import warm_up
from pxcache_core.prompt.jsonio import Unreadable, as_bytes
from pxcache_core.steps.settings import PROFILES, Settings

_HEADER = re.compile(r"([A-Za-z0-9_-]+): *([ -~]*)")


def _headers(_context: click.Context, _option: click.Parameter, lines: tuple[str, ...]) -> dict[str, str]:
    matches = [_HEADER.fullmatch(line.strip()) for line in lines]
    if not all(matches):
        raise click.BadParameter("write it as 'Name: value', in ASCII")
    return {match[1].lower(): match[2] for match in matches if match}


@click.command("warmup")
@click.argument("file", metavar="REQUEST.json", type=Path)
@click.option(
    "--profile",
    type=click.Choice(list(PROFILES)),
    default="balanced",
    show_default=True,
    help="The profile that the proxy runs.",
)
@set_option
@click.option("--model", default="", help="The model, in place of the body's own. A Gemini body names none.")
@base_url_option
@key_env_option
@click.option(
    "-H",
    "--header",
    "headers",
    multiple=True,
    callback=_headers,
    metavar="'NAME: VALUE'",
    help="A header that the client sends too. May be repeated.",
)
@show_text_option
@json_option
@dir_option
@store_option
def command(
    file: Path,
    profile: str,
    assignments: tuple[str, ...],
    model: str,
    base_url: str,
    key_variable: str,
    headers: dict[str, str],
    show_text: bool,
    as_json: bool,
    folder: Path | None,
    store: StoreUrl | None,
) -> None:
    """Prime the provider's cache with a request's tools and system prompt, as the proxy would send them.

    This sends one billed request for the least output allowed, with the key in the vendor's usual variable, such as
    ANTHROPIC_API_KEY. Its cost goes into the event log.
    """
    state = State(folder, store)
    settings = settings_of(profile, assignments)
    try:
        wire_format, model, body = _read(file, model)
        endpoint = find_endpoint(
            model, os.environ, wire_format=wire_format, base_url=base_url, key_variable=key_variable
        )
        request = _prepare(state, Request(endpoint.host, endpoint.path, body, time.time()), settings)
    except Unreadable as error:
        raise UnreadableFile(name_of(file), str(error)) from None
    finally:
        state.ledger.close()
    events: list[Event] = []

    def log(outcome: Outcome) -> None:
        event = request.event(outcome, time.time())
        events.append(event)
        _add_to_log(state, event)
        if store:
            _add_to_history(state, event)

    call(endpoint, request.payload.body, headers, log).check(endpoint, quote=show_text)
    *failed, answered = events
    if as_json:
        print_json(answered)
    else:
        _print(answered, request.worst.model.cache)
    failed_usd = sum(map(billed_usd, failed))
    if failed_usd:
        note(f"Attempts that failed may have cost {dollars(failed_usd)} more, and are logged at that price.")


def _prepare(state: State, request: Request, settings: Settings) -> OwnRequest:
    """Return the warm-up for a client's request. Raises Unreadable."""
    engine = state.engine()
    exchange = engine.prepare(request, settings, trial=True)
    view = engine.session(request)
    own = warm_up(view, exchange)
    fault = exchange.fault or view.fault
    if fault:
        raise Failure(f"nothing was sent, since the proxy's forms are unknown: {fault}")
    return own


def _add_to_log(state: State, event: Event) -> None:
    try:
        state.log.write(event)
    except OSError as error:
        note(f"The cost could not be logged in {state.log.path}: {error.strerror or error}")


def _add_to_history(state: State, event: Event) -> None:
    """Store the event now, since no proxy may follow this folder's log."""
    try:
        with closing(history_of(state)) as history:
            history.add([event])
    except HistoryError as error:
        note(f"The cost could not be stored. {error}")


def _read(file: Path, model: str) -> tuple[str, str, bytes]:
    """Return the request's format, model and body."""
    body = read_json(file)
    wire = formats.guess_route(body).wire
    if wire is formats.CONVERSE:
        raise Unreadable("a Converse request cannot be sent from here, since Bedrock is not supported")
    model = model or str(body.get("model") or "")
    if not model:
        raise Unreadable("the request names no model; give --model")
    if wire is not formats.GEMINI:  # Gemini takes the model in the path.
        body = body | {"model": model}
    return wire.name, model, as_bytes(body)


def _print(event: Event, rules: CacheRules) -> None:
    usage = event.usage
    counts = {"written": usage.written, "already_cached": usage.read, "uncached": usage.fresh}
    rows = labelled(
        input="unknown" if usage.input is None else f"{usage.input:,} tokens",
        **{name: f"{count:,} tokens" for name, count in counts.items() if count},
        cost=dollars(event.bill.billed_usd if event.bill else None),
        event=event.id,
    )
    print_tables(Table(f"Sent the tools and system prompt to {event.model} at {event.host}", rows))
    if usage.input is not None and usage.input < rules.minimum:
        note(f"Nothing was cached: this model caches no prefix under {rules.minimum:,} tokens.")
