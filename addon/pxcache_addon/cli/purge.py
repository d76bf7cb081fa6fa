from contextlib import closing
from pathlib import Path

import click

from pxcache_addon.cli.options import dir_option
from pxcache_addon.cli.output import say
from pxcache_addon.state import State
from pxcache_addon.summary import size

_MEANING = """\
The ledger remembers how each block was sent, and holds the only prompt text that pxcache stores. Without it:
  - a conversation that goes on is rewritten afresh, so its cache is written again at full price;
  - on a model that binds thinking, a rewritten conversation may be refused, or lose its earlier reasoning;
  - `pxcache recover` and `pxcache inspect --show-text` have nothing to show for past requests.
New conversations and the event log are not affected. A running proxy keeps its copy in memory until it stops."""


@click.command("purge")
@click.option("-y", "--yes", is_flag=True, help="Do not ask first.")
@dir_option
def command(yes: bool, folder: Path | None) -> None:
    """Empty the ledger, and with it all the prompt text that pxcache has stored."""
    with closing(State(folder).ledger) as ledger:
        if not ledger.path.exists():
            say(f"There is no ledger in {ledger.path.parent}.")
            return
        held = size(ledger.stats().bytes)
        click.echo(_MEANING)
        say(f"{ledger.path} holds {held}.")
        if not yes:
            click.confirm("Empty it?", abort=True)
        ledger.purge()
    say("The ledger is empty.")
