import os
import re
import secrets
import time
from pathlib import Path

import click
import msgspec

from pxcache_addon.calling import call
from pxcache_addon.cli import Failure
from pxcache_addon.cli.assignments import settings_of
from pxcache_addon.cli.options import (
    base_url_option,
    dir_option,
    json_option,
    key_env_option,
    set_option,
    show_text_option,
)
from pxcache_addon.cli.output import note, print_fields, print_json
from pxcache_addon.endpoints import find_endpoint
from pxcache_addon.files import UnreadableFile, name_of, read_json
from pxcache_addon.plain_text import filled
from pxcache_addon.recordings.recorded import encode
from pxcache_addon.state import State
from pxcache_addon.summary import dollars
from pxcache_core import wire
from pxcache_core.diagnose.ending import Ended
from pxcache_core.diagnose.event import Event
from pxcache_core.errands import settle_errand, warm_up
from pxcache_core.jsonio import Unreadable
from pxcache_core.models import CacheRules
from pxcache_core.pipeline.job import Request
from pxcache_core.settings import PROFILES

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
) -> None:
    """Prime the provider's cache with a request's tools and system prompt, as the proxy would send them.

    This sends one billed request for the least output allowed, with the key in the vendor's usual variable, such as
    ANTHROPIC_API_KEY. Its cost goes into the event log.
    """
    state, settings, now = State(folder), settings_of(profile, assignments), time.time()
    try:
        wire_format, model, body = _read(file, model)
        endpoint = find_endpoint(
            model, os.environ, wire_format=wire_format, base_url=base_url, key_variable=key_variable
        )
        exchange, errand = warm_up(state.engine(), Request(endpoint.host, endpoint.path, body, now), settings)
    except Unreadable as error:
        raise UnreadableFile(name_of(file), str(error)) from None
    finally:
        state.ledger.close()
    if fault := exchange.job.session.fault:
        raise Failure(f"nothing was sent, since the proxy's forms are unknown: {fault}")
    answer = call(endpoint, errand.body, headers)
    event = settle_errand(exchange, Ended(secrets.token_hex(6), answer.reply, answer.status), "warmup", now)
    try:
        state.log.append(msgspec.json.encode(event))
    except OSError as error:
        note(f"The cost could not be logged in {state.log.path}: {error.strerror or error}")
    answer.check(endpoint, quote=show_text)
    print_json(event) if as_json else _print(event, exchange.job.model.cache)


def _read(file: Path, model: str) -> tuple[str, str, bytes]:
    """The format, the model and the body."""
    body = read_json(file)
    speaks = wire.guess_route(body).wire
    model = model or str(body.get("model") or "")
    if not model:
        raise Unreadable("the request names no model; give --model")
    return speaks.name, model, encode(body if speaks is wire.GEMINI else body | {"model": model})


def _print(event: Event, rules: CacheRules) -> None:
    usage = event.usage
    counts = {"written": usage.written, "already_cached": usage.read, "uncached": usage.fresh}
    rows = filled(
        input="unknown" if usage.input is None else f"{usage.input:,} tokens",
        **{name: f"{count:,} tokens" for name, count in counts.items() if count},
        cost=dollars(event.bill.billed_usd if event.bill else None),
        event=event.id,
    )
    print_fields(f"Sent the static prefix to {event.model} at {event.host}", rows)
    if usage.input is not None and usage.input < rules.minimum:
        note(f"Nothing was cached: this model caches no prefix under {rules.minimum:,} tokens.")
