"""Takes credentials and attached files out of the text of tools and opaque blocks, which is stored, counted and shown.

Requests keep them: a block is written from the JSON that it was read from.
"""

import re
from functools import lru_cache
from hashlib import sha256
from typing import Any

REDACTED = "[pxcache: redacted]"

_SECRET = re.compile(r"auth(?!or(?!iz))|secret|password|credential|api_?key|headers$|token$", re.IGNORECASE)
# These hold the names and shapes of a tool's arguments, which the model reads.
_SCHEMA = re.compile(r"parameters|schema$|examples$|^response$|^format$", re.IGNORECASE)
_SEALED = re.compile(r"encrypted")  # base64 of text, which is billed as that text
_BASE64 = re.compile(r"(?:data:[^,]{0,200},)?[A-Za-z0-9+/_\r\n-]{1000}")
_ADDRESS = re.compile(r"(?:url|uri|endpoint)$", re.IGNORECASE)


def redacted(value: Any, files: list[int] | None = None) -> Any:
    """Return `value` without credentials. Given `files`, take out attached files too, and add their sizes to it."""
    if isinstance(value, list):
        return [redacted(item, files) for item in value]
    if isinstance(value, dict):
        return {name: _member(name, member, files) for name, member in value.items()}
    if files is not None and isinstance(value, str) and _BASE64.match(value):
        files.append(len(value))
        return REDACTED
    return value


def _member(name: str, value: Any, files: list[int] | None) -> Any:
    field = _field(name)
    if field is _SECRET and value:
        return REDACTED
    if field is _ADDRESS and isinstance(value, str) and "://" in value[:12]:  # it may hold a key anywhere
        return f"{REDACTED} {sha256(value.encode()).hexdigest()[:16]}"
    return value if field is _SEALED or (field is _SCHEMA and files is None) else redacted(value, files)


@lru_cache(1024)
def _field(name: str) -> re.Pattern[str] | None:
    return next((pattern for pattern in (_SECRET, _SCHEMA, _ADDRESS, _SEALED) if pattern.search(name)), None)
