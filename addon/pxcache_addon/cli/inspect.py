"""`pxcache inspect`: explains one request from the history."""

from pathlib import Path

import click
import msgspec

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import dir_option, json_option, show_text_option, store_option
from pxcache_addon.cli.output import note, print_json, print_tables, say, show_import
from pxcache_addon.cli.stored import look_up, read_ledger
from pxcache_addon.reporting.escaping import escape_control_lines
from pxcache_addon.reporting.inspection import inspection_tables
from pxcache_addon.reporting.numbers import counted
from pxcache_addon.reporting.summary import with_detail
from pxcache_addon.reporting.table import Styled
from pxcache_addon.reporting.words import step_phrases
from pxcache_addon.storage.opening import open_history
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.diagnostics.details import DETAILS
from pxcache_core.diagnostics.event import Event
from pxcache_core.diagnostics.sent_text import SentText, sent_texts


@click.command("inspect")
@click.argument("event_id", metavar="[ID]", default="")
@click.option(
    "--all", "every_layer", is_flag=True, help="List every layer; runs of untouched ones are otherwise folded."
)
@show_text_option
@json_option
@dir_option
@store_option
def command(
    event_id: str, every_layer: bool, show_text: bool, as_json: bool, folder: Path | None, store: StoreUrl | None
) -> None:
    """Explain one request: its bill, its cache miss, its layers and what pxcache did.

    ID is the start of an id from the console or from `pxcache report`. Without it, the latest request is shown.
    --show-text adds each cut, digest, stub, pointer and caption as the model got it.
    """
    state = State(folder, store)
    event = _find(state, event_id.strip().lower())
    if show_text:
        _print_with_text(state, event, every_layer, as_json)
    elif as_json:
        print_json(event)
    else:
        print_tables(*inspection_tables(event, every_layer=every_layer))
    if event.sent and not event.layers:
        note("The history does not have the layers of this request.")


def _print_with_text(state: State, event: Event, every_layer: bool, as_json: bool) -> None:
    """Print an event with the prompt text that the ledger holds for it."""
    detail = look_up(state, DETAILS, event.id, event.tenant)
    texts = read_ledger(state, event.tenant, lambda ledger: sent_texts(ledger, event)) or []
    if as_json:
        print_json(msgspec.to_builtins(event) | {"text": detail, "sent_texts": texts})
        return
    print_tables(*inspection_tables(event, detail, every_layer=every_layer))
    for sent in texts:
        _print_sent(sent)
    has_detail = detail is not None and (detail.excerpt is not None or not event.divergence)
    if not has_detail and not any(sent.text for sent in texts):
        note("The ledger holds no text for this request.")


def _print_sent(sent: SentText) -> None:
    """Print a text under its place. It is neither indented nor wrapped, so that it reads as the model got it."""
    steps = step_phrases(sent.steps)
    if steps and sent.pages:
        steps += f", followed by {counted(sent.pages, 'page')}"
    say()
    say(Styled(with_detail(f"Sent as {sent.place}", steps), "bold"))
    if sent.text is None:
        say(Styled("The ledger no longer holds this text.", "dim"))
    else:
        click.echo(escape_control_lines(sent.text))


def _find(state: State, start_of_id: str) -> Event:
    """Return the newest event whose id starts so, with all its layers."""
    with open_history(state, show_import, note) as history, history.reading() as view:
        event = view.newest_event(start_of_id)
        if event:
            return view.whole(event)
    if start_of_id:
        raise Failure(f"no request with the id {start_of_id!r} is logged in {state.place}")
    raise Failure(f"no request has been logged in {state.place}")
