"""Prints to the terminal, with control characters escaped."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import click
import msgspec

from pxcache_addon.cli import OutputFailed
from pxcache_addon.reporting.escaping import escape_control
from pxcache_addon.reporting.numbers import counted
from pxcache_addon.reporting.spreadsheet import Record, as_csv
from pxcache_addon.reporting.table import Cell, Styled, Table, as_text, wrapped

if TYPE_CHECKING:
    from rich.console import Console
    from rich.progress import Progress

_QUIET_S = 0.5


def say(*parts: Cell) -> None:
    """Print one line."""
    _echo("".join(map(_painted_cell, parts)), sys.stdout)


def note(text: str) -> None:
    """Print one line to standard error, so that piped output stays clean."""
    _echo(_painted_cell(Styled(text, "dim")), sys.stderr)


def print_json(value: Any) -> None:
    # Escaping all but ASCII keeps control characters from the terminal, whatever its encoding.
    _echo(json.dumps(msgspec.to_builtins(value), indent=2), sys.stdout)


def print_csv(columns: Sequence[str], records: Iterable[Record]) -> None:
    _echo(as_csv(columns, records), sys.stdout, ends_line=False)


def print_prose(*paragraphs: Cell) -> None:
    """Print each paragraph on a line, which a terminal gets broken between words."""
    for paragraph in paragraphs:
        text = escape_control(str(paragraph))
        style = paragraph.style if isinstance(paragraph, Styled) else ""
        indent = len(text) - len(text.lstrip())
        _echo(" " * indent + _painted(wrapped(text.lstrip(), indent, _width()), style), sys.stdout)


def print_tables(*tables: Table) -> None:
    """Print tables with an empty line between them. A table without rows is left out."""
    text = as_text(tables, _painted, _width())
    if text:
        _echo(text, sys.stdout)


def console(*, stderr: bool = False) -> "Console":
    """Return a rich console, for animations. rich is slow to import, so plain output does without it."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def show_import(batches: Iterator[int]) -> None:
    """Run an import of event logs, given the number of new events in each batch. A terminal is told of a long one."""
    quiet_until = time.monotonic() + _QUIET_S
    added = 0
    for more in batches:
        added += more
        if time.monotonic() > quiet_until and sys.stderr.isatty():
            break
    else:
        return
    with console(stderr=True).status("Reading the event log") as status:
        for more in batches:
            added += more
            status.update(f"Reading the event log: {counted(added, 'new event')}")


def progress_bar(title: str) -> "Progress":
    """Return a temporary progress bar that shows only on a terminal."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

    screen = console(stderr=True)
    return Progress(
        TextColumn(title),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=screen,
        transient=True,
        disable=not screen.is_terminal,
        redirect_stdout=False,
    )


def _painted_cell(cell: Cell) -> str:
    if isinstance(cell, Styled):
        return _painted(escape_control(cell.text), cell.style)
    return escape_control(cell)


def _painted(text: str, style: str) -> str:
    if not text:
        return text
    for word in style.split():
        if word == "bold":
            text = click.style(text, bold=True)
        elif word == "dim":
            text = click.style(text, dim=True)
        else:
            text = click.style(text, fg=word)
    return text


def _width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def _echo(text: str | bytes, stream: TextIO, *, ends_line: bool = True) -> None:
    try:
        click.echo(text, stream, nl=ends_line, color=_takes_colour(stream))
    except OSError as error:
        raise OutputFailed(error) from None


def _takes_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return False
    return stream.isatty() or bool(os.environ.get("FORCE_COLOR"))
