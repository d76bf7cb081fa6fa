"""Reads the TOML tables that ship with the core, with a user's own merged over them."""

import tomllib
from functools import cache
from importlib.resources import files
from typing import Any, TypeVar

import msgspec

from pxcache_core.prompt.bad_input import BadInput
from pxcache_core.prompt.jsonio import Json

T = TypeVar("T")


class TableError(BadInput):
    """A table is not valid. The message names the entry and the cause."""


def load(name: str, overrides: str = "") -> Json:
    """Return a shipped table with the user's TOML merged over it. Its parts are shared, so do not change them."""
    shipped = _shipped(name)
    table = merge(shipped, parse(overrides))
    unknown = table.keys() - shipped.keys()
    if unknown:
        raise TableError(f"unknown section {min(unknown)!r}; the sections are {', '.join(shipped)}")
    return table


@cache
def _shipped(name: str) -> Json:
    return tomllib.loads(files("pxcache_core").joinpath("data", name).read_text(encoding="utf-8"))


def parse(text: str) -> Json:
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise TableError(f"not TOML: {error}") from None


def merge(below: Json, above: Json) -> Json:
    """Return `below` with the values of `above`. Where both have a table, those are merged too."""
    merged = below | above
    for key, value in above.items():
        if isinstance(value, dict) and isinstance(below.get(key), dict):
            merged[key] = merge(below[key], value)
    return merged


def typed(entry: Any, kind: type[T], where: str) -> T:
    try:
        return msgspec.convert(entry, kind)
    except msgspec.ValidationError as error:
        raise TableError(f"{where}: {error}") from None


def typed_entries(section: Any, kind: type[T], where: str) -> dict[str, T]:
    """Return a section's entries as `kind`. Each is converted alone, so that an error names the one at fault."""
    return {name: typed(entry, kind, f"{where}.{name}") for name, entry in typed(section, Json, where).items()}
