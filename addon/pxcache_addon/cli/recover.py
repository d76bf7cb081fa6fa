"""`pxcache recover`: prints the original text of a block."""

import sys
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import dir_option, store_option
from pxcache_addon.cli.stored import look_up
from pxcache_addon.reporting.escaping import escape_control_lines
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.steps.way_back import ID_CHARS
from pxcache_core.store.records import ORIGINALS


@click.command("recover")
@click.argument("block_id", metavar="ID")
@click.option("--tenant", default="", metavar="NAME", help="The tenant who sent it, on a proxy with tenants.")
@dir_option
@store_option
def command(block_id: str, tenant: str, folder: Path | None, store: StoreUrl | None) -> None:
    """Print the original text of a block that was imaged or cut while pxcache_keep_originals was on.

    ID is in the block's caption, and in `pxcache inspect`; the SHA-256 in a cut's header works too. A pipe or a file
    gets the exact bytes; on a terminal, control characters are escaped.
    """
    state = State(folder, store)
    text = look_up(state, ORIGINALS, block_id.strip(" :]").lower()[:ID_CHARS], tenant)
    if text is None:
        raise Failure(
            f"the ledger in {state.place} holds no original with the id {block_id!r}; "
            "originals are stored only while pxcache_keep_originals is on, and a tenant's are found with --tenant"
        )
    if sys.stdout.isatty():
        click.echo(escape_control_lines(text.replace("\r\n", "\n")), nl=not text.endswith("\n"))
    else:
        click.echo(text.encode(), nl=False)
