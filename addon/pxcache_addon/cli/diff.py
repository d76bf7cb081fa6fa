"""`pxcache diff`: compares two request bodies."""

from pathlib import Path

import click
from msgspec import structs

from pxcache_addon.cli.options import json_option, show_text_option
from pxcache_addon.cli.output import print_json, print_tables
from pxcache_addon.files.reading import UnreadableFile, name_of, read_json
from pxcache_addon.reporting.diff_text import diff_tables
from pxcache_core.diagnostics.diff import diff_prompts, read_any
from pxcache_core.prompt.blocks import Prompt
from pxcache_core.prompt.jsonio import Unreadable, as_bytes


@click.command("diff")
@click.argument("a", type=Path)
@click.argument("b", type=Path)
@click.option("--all", "every_pair", is_flag=True, help="List every pair; runs of identical ones are otherwise folded.")
@show_text_option
@json_option
@click.pass_context
def command(context: click.Context, a: Path, b: Path, every_pair: bool, show_text: bool, as_json: bool) -> None:
    """Find where request B breaks the prefix that request A left in the cache.

    Each file holds a request body (Messages, Chat Completions, Responses, Gemini or Converse) or OpenTelemetry GenAI
    input messages; - is standard input. The exit status is 0 for an intact prefix, 1 for a break and 2 for unreadable
    input.
    """
    found = diff_prompts(_request_in(a), _request_in(b))
    if as_json:
        print_json(found if show_text else structs.replace(found, excerpt=None))
    else:
        print_tables(*diff_tables(found, show_text=show_text, every_pair=every_pair))
    context.exit(0 if found.intact else 1)


def _request_in(path: Path) -> Prompt:
    body = as_bytes(read_json(path))
    try:
        return read_any(body)
    except Unreadable as error:
        raise UnreadableFile(name_of(path), str(error)) from None
