"""What SQL that runs on both SQLite and PostgreSQL may rely on. The status line imports this, so it loads quickly."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Protocol

Parameters = Mapping[str, Any]

NANO = 1e9  # dollars are stored as whole billionths, so that a sum does not depend on its order


class Sql(Protocol):
    """A connection that runs statements whose placeholders are written `:name`."""

    def execute(self, statement: str, parameters: Any = ..., /) -> Any: ...

    def executemany(self, statement: str, rows: Iterable[Any], /) -> Any: ...


class Dialect(NamedTuple):
    """The words in which the two databases differ."""

    text: str  # the type of text that is compared byte by byte
    bytes: str
    round_down: str  # a template that turns a positive number into an integer
    in_key_order: str  # ends the definition of a table whose rows are best stored in the order of their key


SQLITE = Dialect(text="TEXT", bytes="BLOB", round_down="CAST({} AS INTEGER)", in_key_order="WITHOUT ROWID")
POSTGRES = Dialect(text='TEXT COLLATE "C"', bytes="bytea", round_down="floor({})", in_key_order="")


def one_of(column: str, values: Iterable[str]) -> tuple[str, Parameters]:
    """Return the condition that a column has one of some values, and its parameters. There must be at least one."""
    parameters = {f"{column}{number}": value for number, value in enumerate(values)}
    return f"{column} IN ({placeholders(parameters)})", parameters


def placeholders(names: Iterable[str]) -> str:
    return ", ".join(f":{name}" for name in names)


def sums_of(columns: Iterable[str]) -> str:
    return ", ".join(f"sum({name})" for name in columns)
