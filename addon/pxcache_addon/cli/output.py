"""Prints to the terminal, with control characters escaped."""

import json
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import click
import msgspec
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from pxcache_addon.reporting.escaping import escape_control

Cell = str | Text

_UNBOUNDED = 10_000
_VERDICT_COLOURS = {"Miss": "red", "Break": "red", "Intact": "green", "Warnings": "yellow"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # rich would exit with 1, which is a verdict here


def console(*, stderr: bool = False) -> Console:
    made = _Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = _UNBOUNDED  # a file or a pipe has no edge to wrap at
    return made


def say(*parts: Cell) -> None:
    console().print(Text.assemble(*map(_text, parts)), soft_wrap=True)


def note(text: str) -> None:
    """Print to standard error, so that piped output stays clean."""
    console(stderr=True).print(styled(text, "dim"), soft_wrap=True)


def styled(text: str, style: str) -> Text:
    return Text(escape_control(text), style=style)


def gain(text: str, amount: float | None) -> Text:
    """Colour a saving green and a loss red."""
    return styled(text, "" if not amount else "green" if amount > 0 else "red")


def print_json(value: Any) -> None:
    # Escaping all but ASCII keeps control characters from the terminal, whatever its encoding.
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))


def print_sections(text: str) -> None:
    """Print text with its unindented lines in bold."""
    lines = (
        styled(line, "" if line.startswith(" ") else f"bold {_VERDICT_COLOURS.get(line.partition(':')[0], '')}")
        for line in text.split("\n")
    )
    console().print(Text("\n").join(lines), soft_wrap=True)


def print_fields(title: str, rows: Iterable[Sequence[Cell]]) -> None:
    """Print labelled values under a title."""
    table = Table(box=None, show_header=False, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*map(_text, row))
    _print_titled(title, table)


def print_table(
    title: str, headings: Sequence[str], rows: Iterable[Sequence[Cell]], left: Collection[int] = (0,)
) -> None:
    """Print a table, right-aligned except for the columns in `left`."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1), header_style="dim", border_style="dim")
    for at, heading in enumerate(headings):
        table.add_column(heading, justify="left" if at in left else "right")
    for row in rows:
        table.add_row(*map(_text, row))
    _print_titled(title, table)


def progress_bar(title: str) -> Progress:
    """Return a temporary progress bar that shows only on a terminal."""
    screen = console(stderr=True)
    columns = TextColumn(title), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    return Progress(*columns, console=screen, transient=True, disable=not screen.is_terminal, redirect_stdout=False)


def _print_titled(title: str, table: Table) -> None:
    for column in table.columns:
        column.overflow = "fold"  # a narrow terminal must not cut a figure short
    screen = console()
    screen.print(styled(title, "bold"), soft_wrap=True)
    for line in screen.render_lines(table, pad=False):
        text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
        text.rstrip()
        screen.print(text, soft_wrap=True)


def _text(cell: Cell) -> Text:
    return cell if isinstance(cell, Text) else Text(escape_control(cell))
