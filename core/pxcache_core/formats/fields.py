"""Reads values out of JSON whose shape nobody has checked.

`dig` and `objects` pass over whatever has another shape. `string` and `listed` insist on theirs, and raise one of
`SHAPE_ERRORS`.
"""

import re
from hashlib import sha256
from typing import Any

from pxcache_core.prompt.jsonio import Json, as_text

# What indexing into JSON of another shape raises. Readers assume the right shape and leave these to their callers.
SHAPE_ERRORS = (AttributeError, LookupError, TypeError)

_NAME = re.compile(r"[\w.:/@\[\]-]{1,200}")


def dig(value: Any, *keys: str) -> Any:
    """Return the nested member that `keys` lead to, or None if one of them is missing."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def objects(value: Any) -> list[Json]:
    """Return the objects in a list, and nothing for a value that is not a list."""
    if not isinstance(value, list):
        return []
    return [item for item in value if isinstance(item, dict)]


def string(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value


def listed(value: Any) -> list[Any]:
    if not isinstance(value, list):
        raise TypeError("expected a list")
    return value


def without(node: Json, *keys: str) -> Json:
    return {key: value for key, value in node.items() if key not in keys}


def word(value: Any) -> str:
    """Return a value that is a short name, such as an id, a model or a status, and "" for any other.

    Prose in such a field may quote the prompt, and must not reach a log.
    """
    if isinstance(value, str) and _NAME.fullmatch(value):
        return value
    return ""


def identifier(value: Any) -> str:
    """Return a stored response's id, or its hash if it is not a plain word: some gateways pack their state into it."""
    if not (value and isinstance(value, str)):
        return ""
    return word(value) or sha256(value.encode()).hexdigest()


def error_name(holder: Json) -> str:
    """Return the provider's name for the error that `holder` reports, or "" if it reports none."""
    error = holder.get("error")
    if not error:
        return ""
    return word(dig(error, "code")) or word(dig(error, "type")) or word(dig(error, "status")) or "error"


def settings_of(body: Json, *paths: str) -> dict[str, str]:
    """Return, as JSON text, the values that a body has at these dotted paths."""
    values = {path: dig(body, *path.split(".")) for path in paths}
    return {path: as_text(value) for path, value in values.items() if value is not None}
