"""Reads the options `--since` and `--until`."""

import math

import click

from pxcache_addon.storage.history_view import parse_time


def _read_time(_context: click.Context, option: click.Parameter, text: str | None) -> float:
    """Return the time that an option gives, or no limit if it is missing. A date stands for the start of its day."""
    if text is None:
        return -math.inf if option.name == "since" else math.inf
    try:
        return parse_time(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def check_period(since: float, until: float) -> None:
    if since >= until:
        raise click.UsageError("--since must be earlier than --until")


since_option = click.option(
    "--since", callback=_read_time, metavar="WHEN", help="Start at a date (2026-03-31) or a span ago (12h, 7d)."
)
until_option = click.option("--until", callback=_read_time, metavar="WHEN", help="End before a date or a span ago.")
