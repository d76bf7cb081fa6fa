from pathlib import Path

import click
import msgspec

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import dir_option, json_option, show_text_option
from pxcache_addon.cli.output import note, print_json, print_sections
from pxcache_addon.cli.stored import look_up
from pxcache_addon.events import find_event
from pxcache_addon.inspection import inspection
from pxcache_addon.state import State
from pxcache_core.diagnose.examiner import DETAILS


@click.command("inspect")
@click.argument("event_id", metavar="[ID]", default="")
@click.option(
    "--all", "every_layer", is_flag=True, help="List every layer; runs of untouched ones are otherwise folded."
)
@show_text_option
@json_option
@dir_option
def command(event_id: str, every_layer: bool, show_text: bool, as_json: bool, folder: Path | None) -> None:
    """Explain one request: its bill, its cache miss, its layers and what pxcache did.

    ID is the start of an id from the console or from `pxcache report`. Without it, the latest request is shown.
    """
    state = State(folder)
    event = find_event(state.folder, event_id.strip().lower())
    if event is None:
        missing = f"no request with the id {event_id!r} is" if event_id else "no request has been"
        raise Failure(f"{missing} logged in {state.folder}")
    detail = look_up(state, DETAILS, event.id) if show_text else None
    if as_json:
        print_json(msgspec.to_builtins(event) | ({"text": detail} if show_text else {}))
        return
    print_sections(inspection(event, detail, every_layer=every_layer))
    if show_text and not (detail and (detail.excerpt or not event.divergence)):
        note("The ledger holds no text for this request.")
