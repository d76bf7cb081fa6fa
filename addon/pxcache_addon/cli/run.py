import os
import shutil
from contextlib import suppress
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.launching import port_option, profile_option, settings_of
from pxcache_addon.cli.options import dir_option, set_option
from pxcache_addon.inert import inert
from pxcache_addon.launch import child
from pxcache_addon.launch.background import BackgroundProxy, Outcome, ProxyFailed
from pxcache_addon.launch.plan import Plan
from pxcache_addon.launch.routing import NO_UPSTREAM, UPSTREAM, is_listened_on, proxy_variables
from pxcache_addon.proxy.hosts import is_loopback

_FORWARD_MODES = ("regular", "upstream")


class _NotFound(Failure):
    exit_code = 127


class _NotExecutable(Failure):
    exit_code = 126


@click.command("run", context_settings={"allow_interspersed_args": False})
@profile_option
@set_option
@port_option(default=0, help="The port of the proxy and its live page. [default: a free one]")
@dir_option
@click.argument("arguments", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    profile: str | None, assignments: tuple[str, ...], port: int, folder: Path | None, arguments: tuple[str, ...]
) -> None:
    """Run a command behind a proxy of its own, as in `pxcache run -- claude`.

    Only that command is pointed at the proxy and trusts its certificate. When it ends, the proxy stops, a summary
    goes to standard error, and pxcache exits with the command's status.
    """
    program = _find(arguments[0])
    plan = Plan.of(port, settings_of(profile, folder, assignments), os.environ)
    if (onward := plan.upstream) and is_loopback(onward.host) and not is_listened_on(onward.port, onward.host):
        raise Failure(f"{onward.variable} names {onward.url}, where nothing listens; start that proxy or unset it")
    try:
        with BackgroundProxy(plan) as proxy:
            if proxy.mode not in _FORWARD_MODES:
                raise Failure(f"HTTPS_PROXY cannot name a proxy in {proxy.mode} mode; use `pxcache serve` for that")
            environ = {**os.environ, **proxy_variables(proxy.port, proxy.own_hosts, os.environ), **plan.trust.variables}
            environ[UPSTREAM] = os.environ[plan.upstream.variable] if plan.upstream else NO_UPSTREAM
            try:
                status = child.run(arguments, program, environ, started=proxy.guard)
            except OSError as error:
                raise _NotExecutable(f"{arguments[0]} cannot be run: {error.strerror}") from None
            _print(_outcome(proxy))
    except ProxyFailed as error:
        raise Failure(f"the proxy did not start: {error}") from None
    child.exit_like(status)


def _find(name: str) -> str:
    if program := shutil.which(name) or shutil.which(name, os.F_OK):
        return program
    if "=" in name or " " in name:
        raise _NotFound(f"{name}: command not found. For a line of shell, use `pxcache run -- sh -c 'LINE'`")
    raise _NotFound(f"{name}: command not found. If it is an alias or a shell function, give the program's path")


def _outcome(proxy: BackgroundProxy) -> Outcome:
    try:
        return proxy.finish()
    except ProxyFailed as error:
        return Outcome(f"the proxy stopped before the command did: {error}", ["`pxcache report` has what it logged."])


def _print(outcome: Outcome) -> None:
    with suppress(OSError):  # the terminal may have closed
        click.echo(f"{click.style('pxcache:', bold=True)} {inert(outcome.headline)}", err=True)
        for remark in outcome.remarks:
            click.secho(f"  {inert(remark)}", dim=True, err=True)
