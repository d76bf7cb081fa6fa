from contextlib import closing
from pathlib import Path

import click
import msgspec

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import dir_option, json_option, show_text_option, store_option
from pxcache_addon.cli.output import note, print_json, print_tables, say, styled
from pxcache_addon.cli.stored import look_up, read_ledger
from pxcache_addon.history.opening import history_of
from pxcache_addon.reporting.escaping import escape_control_lines
from pxcache_addon.reporting.inspection import inspection_tables
from pxcache_addon.reporting.summary import counted
from pxcache_addon.storage.events import find_event
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.diagnostics.diagnoser import DETAILS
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
    --show-text adds each cut, stub, pointer and caption as the model got it.
    """
    state = State(folder, store)
    event = _find(state, event_id.strip().lower())
    if event is None:
        missing = f"no request with the id {event_id!r} is" if event_id else "no request has been"
        raise Failure(f"{missing} logged in {state.place}")
    detail = look_up(state, DETAILS, event.id, event.tenant) if show_text else None
    texts = read_ledger(state, event.tenant, lambda session: sent_texts(session, event)) if show_text else None
    if as_json:
        print_json(msgspec.to_builtins(event) | ({"text": detail, "sent_texts": texts or []} if show_text else {}))
        return
    print_tables(*inspection_tables(event, detail, every_layer=every_layer))
    for sent in texts or ():
        _print_sent(sent)
    if store and event.sent and not event.layers:
        note("The layers of this request are only in the event log of the proxy that served it.")
    has_detail = detail is not None and (detail.excerpt is not None or not event.divergence)
    if show_text and not (has_detail or any(sent.text for sent in texts or ())):
        note("The ledger holds no text for this request.")


def _print_sent(sent: SentText) -> None:
    """Print a text under its place. It is neither indented nor wrapped, so that it reads as the model got it."""
    pages = f", followed by {counted(sent.pages, 'page')}" if sent.pages else ""
    steps = f" ({', '.join(sent.steps)}{pages})" if sent.steps else ""
    say()
    say(styled(f"Sent as {sent.place}{steps}", "bold"))
    if sent.text is None:
        say(styled("The ledger no longer holds this text.", "dim"))
    else:
        click.echo(escape_control_lines(sent.text))


def _find(state: State, start_of_id: str) -> Event | None:
    """Return the newest event with this id prefix. The folder's copy is preferred, since a store keeps no layers."""
    logged = find_event(state.folder, start_of_id)
    if state.store is None:
        return logged
    with closing(history_of(state)) as history, history.reading() as view:
        stored = view.newest_event(start_of_id)
    return max(filter(None, (logged, stored)), key=lambda event: event.time, default=None)
