"""The options that several commands share."""

from pathlib import Path

import click

dir_option = click.option(
    "--dir",
    "folder",
    type=click.Path(file_okay=False, path_type=Path),
    help="The state folder. [default: $PXCACHE_DIR, or the user's state folder]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for programs.")
show_text_option = click.option("--show-text", is_flag=True, help="Print prompt text too.")
