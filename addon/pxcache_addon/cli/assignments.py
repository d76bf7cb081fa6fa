"""Reads `--set NAME=VALUE`, spelled as for mitmproxy, into changes to a profile's settings."""

import difflib
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from typing import Any

from pxcache_addon.context_pack import build_pack
from pxcache_core.settings import OPTIONS

_DEFAULTS: dict[str, Any] = {option.name: option.default for option in OPTIONS}
_TRUTHS = {"": True, "true": True, "false": False}


def changes_of(assignments: Iterable[str]) -> dict[str, Any]:
    """A list option takes one item each time that it is set. Raises ValueError."""
    changes: dict[str, Any] = {}
    for assignment in assignments:
        spelled, _, value = assignment.partition("=")
        name = spelled.strip().removeprefix("pxcache_")
        if name == "context_pack":
            pack = partial(build_pack, Path(value).expanduser())
            changes[name] = cache(pack) if value else None
            if value:
                changes[name]()  # a bad folder is reported now; inside a step it would only be skipped
        elif name not in _DEFAULTS:
            close = difflib.get_close_matches(name, _DEFAULTS, n=1)
            raise ValueError(f"--set: no setting is named {spelled!r}" + "".join(f"; did you mean {c}?" for c in close))
        elif isinstance(_DEFAULTS[name], tuple):
            changes[name] = (*changes.get(name, ()), value) if value else ()
        else:
            changes[name] = _scalar(name, value)
    return changes


def _scalar(name: str, value: str) -> Any:
    kind = type(_DEFAULTS[name])
    try:
        return _TRUTHS[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "a whole number"}.get(kind, "a number")
        raise ValueError(f"--set: {name} must be {wanted}, not {value!r}") from None
