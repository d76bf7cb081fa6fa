"""`pxcache doctor`: prints the findings of a check of the set-up."""

import os
import sys
from pathlib import Path

import click

from pxcache_addon.cli.launching import confdir_option, port_option
from pxcache_addon.cli.options import dir_option, json_option, store_option
from pxcache_addon.cli.output import print_json, say
from pxcache_addon.launch.checkup import Checkup
from pxcache_addon.reporting.table import Styled
from pxcache_addon.storage.store_url import StoreUrl

_COLOURS = {"ok": "green", "note": "yellow", "problem": "bold red"}
_LEVEL_WIDTH = 9
_TOPIC_WIDTH = 13


@click.command("doctor")
@port_option(help="The proxy's port. [default: that of $HTTPS_PROXY, or 8080]")
@json_option
@dir_option
@store_option
@confdir_option
def command(port: int | None, as_json: bool, folder: Path | None, store: StoreUrl | None, confdir: Path) -> None:
    """Check the proxy, certificate trust, the state folder and the traffic, and say why nothing is saved.

    Run it in the shell from which you start your tool. It exits with 1 if it finds a problem.
    """
    diagnosis = list(Checkup(os.environ, port, folder, confdir, store).diagnosis())
    if as_json:
        print_json(diagnosis)
    else:
        for finding in diagnosis:
            level = Styled(finding.level.ljust(_LEVEL_WIDTH), _COLOURS[finding.level])
            say(level, Styled(finding.topic.ljust(_TOPIC_WIDTH), "bold"), finding.text)
            for advice in finding.advice:
                say(" " * (_LEVEL_WIDTH + _TOPIC_WIDTH), Styled(advice, "dim"))
    if any(finding.level == "problem" for finding in diagnosis):
        sys.exit(1)
