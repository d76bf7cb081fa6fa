import sys
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import dir_option
from pxcache_addon.cli.stored import look_up
from pxcache_addon.inert import inert_lines
from pxcache_addon.state import State
from pxcache_core.ledger.records import ORIGINALS
from pxcache_core.steps.imaging import ID_CHARS


@click.command("recover")
@click.argument("block_id", metavar="ID")
@dir_option
def command(block_id: str, folder: Path | None) -> None:
    """Print the original text of a block that was imaged or cut while pxcache_keep_originals was on.

    ID is in the block's caption, and in `pxcache inspect`; the SHA-256 in a cut's header works too. A pipe or a file
    gets the exact bytes; on a terminal, control characters are escaped.
    """
    state = State(folder)
    text = look_up(state, ORIGINALS, block_id.strip(" :]").lower()[:ID_CHARS])
    if text is None:
        raise Failure(
            f"the ledger in {state.folder} holds no original with the id {block_id!r}; "
            "originals are stored only while pxcache_keep_originals is on"
        )
    if sys.stdout.isatty():
        click.echo(inert_lines(text.replace("\r\n", "\n")), nl=not text.endswith("\n"))
    else:
        click.echo(text.encode(), nl=False)
