"""The tags that an application gives its requests, as in `feature=search,customer=42`."""

from collections.abc import Iterator
from hashlib import sha256

MOST_TAGS = 8
LONGEST_NAME = 40  # in characters
LONGEST_VALUE = 80

_HASH_CHARS = 8
_CUT = f"tags were shortened to names of {LONGEST_NAME} characters and values of {LONGEST_VALUE}"
_NAMELESS = "a tag without a name was left out; write tags as in feature=search,customer=42"
_TOO_MANY = f"tags after the first {MOST_TAGS} were left out"


def read_tags(text: str) -> tuple[dict[str, str], list[str]]:
    """Return the tags in a header's text, and warnings about what did not fit. The last value of a name counts."""
    tags: dict[str, str] = {}
    warnings = set()
    for name, _, value in _items(text):
        kept_name, kept_value = _bounded(name, value)
        if not name:
            warnings.add(_NAMELESS)
        elif kept_name not in tags and len(tags) == MOST_TAGS:
            warnings.add(_TOO_MANY)
        else:
            tags[kept_name] = kept_value
            if (kept_name, kept_value) != (name, value):
                warnings.add(_CUT)
    return tags, sorted(warnings)


def parse_filter(text: str) -> tuple[str, ...]:
    """Return the tags that a user asks for, each as name=value and shortened as a header's are. Raises ValueError."""
    items = list(_items(text))
    if not (items and all(name and sign for name, sign, _ in items)):
        raise ValueError("give a name and a value, as in feature=search")
    return tuple("=".join(_bounded(name, value)) for name, _, value in items)


def _items(text: str) -> Iterator[tuple[str, str, str]]:
    for item in filter(str.strip, text.split(",")):
        name, sign, value = item.partition("=")
        yield name.strip(), sign, value.strip()


def _bounded(name: str, value: str) -> tuple[str, str]:
    return _shortened(name, LONGEST_NAME), _shortened(value, LONGEST_VALUE)


def _shortened(text: str, longest: int) -> str:
    """Return text that fits. It ends in a hash if it was cut, so that different texts stay different."""
    if len(text) <= longest:
        return text
    return f"{text[: longest - _HASH_CHARS - 1]}#{sha256(text.encode(errors='replace')).hexdigest()[:_HASH_CHARS]}"
