"""The options of the commands that start or find the proxy."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from pxcache_addon.launch.trust import DEFAULT_CONFDIR
from pxcache_addon.reporting.words import PROFILE_SENTENCES
from pxcache_addon.storage.store_url import StoreUrl

port_option = partial(click.option, "--port", type=click.IntRange(0, 65_535), metavar="PORT")

_PROFILES = "\n\n".join(f"{name}: {sentence}" for name, sentence in PROFILE_SENTENCES.items())

profile_option = click.option(
    "--profile", metavar="NAME", help=f"How much to change. [default: balanced]\n\n{_PROFILES}"
)
confdir_option = click.option(
    "--confdir",
    type=click.Path(file_okay=False, path_type=Path),
    default=DEFAULT_CONFDIR,
    show_default=True,
    callback=lambda _context, _option, path: path.expanduser().absolute(),
    help="mitmproxy's folder, with its certificate authority. A running proxy's own is used instead.",
)


def settings_of(
    profile: str | None, folder: Path | None, assignments: Sequence[str], store: StoreUrl | None = None
) -> list[str]:
    """Return a command's options as the `NAME=VALUE` settings that the proxy takes."""
    chosen = {"pxcache_profile": profile, "pxcache_dir": folder, "pxcache_store": store and store.secret}
    return [*(f"{name}={value}" for name, value in chosen.items() if value), *assignments]
