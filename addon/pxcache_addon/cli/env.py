"""`pxcache env`: prints the variables that point a shell at the proxy."""

import os
from pathlib import Path

import click

from pxcache_addon.cli.launching import confdir_option, port_option
from pxcache_addon.launch.routing import DEFAULT_PORT, NO_UPSTREAM, UPSTREAM, proxy_variables, status_at, upstream_of
from pxcache_addon.launch.shells import SHELLS, usual_shell
from pxcache_addon.launch.trust import Trust

_NO_PROXY_YET = "No pxcache answers on port {port}. HTTPS will fail here until you run `pxcache serve --port {port}`."


@click.command("env")
@click.option("--shell", "name", type=click.Choice(list(SHELLS)), help="[default: judged from $SHELL]")
@port_option(type=click.IntRange(1, 65_535), default=DEFAULT_PORT, show_default=True, help="The proxy's port.")
@confdir_option
def command(name: str | None, port: int, confdir: Path) -> None:
    """Print the variables that point a shell at `pxcache serve`.

    \b
    sh, bash, zsh  eval "$(pxcache env)"
    fish           pxcache env --shell fish | source
    PowerShell     pxcache env --shell powershell | Invoke-Expression
    """
    shell = SHELLS[name or usual_shell(os.environ)]
    upstream = upstream_of(os.environ, port)
    status = status_at(port) or {}
    if not status:
        click.echo(_NO_PROXY_YET.format(port=port), err=True)
    trust = Trust.prepare(Path(status.get("confdir", confdir)), os.environ)
    variables = proxy_variables(port, status.get("own_hosts", []), os.environ) | trust.variables
    if upstream:
        click.echo(shell.copy(UPSTREAM, upstream.variable))
    else:
        click.echo(shell.set(UPSTREAM, NO_UPSTREAM))
    for variable, value in variables.items():
        click.echo(os.fsencode(shell.set(variable, value)))
