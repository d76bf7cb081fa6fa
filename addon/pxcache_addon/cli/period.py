"""Reads the options `--since` and `--until`."""

import math
from contextlib import suppress
from datetime import date, timedelta

import click

from pxcache_addon.storage.history_view import parse_time


def read_time(_context: click.Context, option: click.Parameter, text: str | None) -> float:
    """Return the time that an option gives, or no limit if it is missing. A date stands for the start of its day."""
    if text is None:
        return -math.inf if option.name == "since" else math.inf
    try:
        return parse_time(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def read_end_of_day(context: click.Context, option: click.Parameter, text: str | None) -> float:
    """Return what `read_time` does, except that a date without a time stands for the end of its day."""
    with suppress(ValueError, OverflowError):
        text = str(date.fromisoformat(text or "") + timedelta(days=1))
    return read_time(context, option, text)


def check_period(since: float, until: float) -> None:
    if since >= until:
        raise click.UsageError("--since must be earlier than --until")


since_option = click.option(
    "--since", callback=read_time, metavar="WHEN", help="Start at a date (2026-03-31) or a span ago (12h, 7d)."
)
