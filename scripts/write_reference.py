"""Write the pages in docs/reference from the code: the options, the fields of an event, and the causes of a miss.

An option's text is its declared summary. A field's text is the comment above its line or at the end of it. A cause's
texts are those of its rules.
"""

import ast
import inspect
import io
import textwrap
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import Field
from pathlib import Path
from typing import Any

from msgspec import inspect as types

from pxcache_addon.proxy.config import OWN_OPTIONS
from pxcache_addon.proxy.options import PREFIX
from pxcache_core.diagnostics.causes import ADVICE, RULES, Cause
from pxcache_core.diagnostics.event import EVENT_VERSION, Event
from pxcache_core.steps.settings import GROUPS, OPTIONS, PROFILES, Settings

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"

_NOTICE = "<!-- scripts/write_reference.py writes this page from the code. Do not edit it by hand. -->"
_NUMBERS_FOR_USERS = {"holdout_percent"}  # every other number of the steps is a threshold
_JSON_TYPES = {types.StrType: "text", types.IntType: "integer", types.FloatType: "number", types.BoolType: "boolean"}


def pages() -> dict[str, str]:
    """Return the text of each page by its file name."""
    parts = {"options.md": _options_page(), "events.md": _events_page(), "causes.md": _causes_page()}
    return {name: "\n\n".join([_NOTICE, *paragraphs]) + "\n" for name, paragraphs in parts.items()}


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(lines)


def _options_page() -> Iterator[str]:
    yield "# Options"
    yield (
        "Give an option as `--set NAME=VALUE`. Most people need only `pxcache_profile`, which is `observe`, "
        "`lossless`,\n`balanced` (the default) or `max`. A profile is a set of defaults, and an option that you set "
        "wins over it."
    )
    groups = defaultdict(list)
    thresholds = []
    for option in OPTIONS:
        if type(option.default) in (int, float) and option.name not in _NUMBERS_FOR_USERS:
            thresholds.append(option)
        else:
            groups[GROUPS[option.name].heading].append(option)
    for heading, options in groups.items():
        yield f"## {heading}"
        yield _table(("Option", *PROFILES, "Meaning"), map(_step_option_row, options))
    yield "## The proxy"
    yield _table(("Option", "Default", "Meaning"), map(_proxy_option_row, OWN_OPTIONS))
    yield "## Thresholds"
    yield "These tune the steps. You should not need to change them."
    yield _table(("Option", *PROFILES, "Meaning"), map(_step_option_row, thresholds))


def _step_option_row(option: Field[Any]) -> Sequence[str]:
    defaults = [_value(Settings.of(profile).value(option.name), ("off", "on")) for profile in PROFILES]
    return f"`{PREFIX}{option.name}`", *defaults, option.metadata["summary"]


def _proxy_option_row(option: Field[Any]) -> Sequence[str]:
    return f"`{PREFIX}{option.name}`", _value(option.default, ("false", "true")), option.metadata["summary"]


def _value(value: object, switch_names: tuple[str, str]) -> str:
    match value:
        case None:
            return "unset"
        case bool():
            return switch_names[value]
        case float():
            return f"{value:g}"
        case tuple():
            return ", ".join(value) or "none"
        case _:
            return str(value) or "none"


def _events_page() -> Iterator[str]:
    yield "# The fields of an event"
    yield (
        f"Each line of `events.jsonl` is one Event of version {EVENT_VERSION}, as JSON. Some objects leave out a field "
        "that has its\ndefault value. Later releases may add fields."
    )
    for shape in _shapes_in(types.type_info(Event), {}).values():
        yield f"## {shape.cls.__name__}"
        if shape.cls.__doc__:
            yield inspect.cleandoc(shape.cls.__doc__)
        comments = {}
        for cls in reversed(shape.cls.__mro__):
            if cls.__module__.startswith("pxcache"):
                comments.update(_comments_of(cls))
        if isinstance(shape, types.StructType):
            rows = [(f"`{one.encode_name}`", _type_name(one.type), comments.get(one.name, "")) for one in shape.fields]
            yield _table(("Field", "Type", "Meaning"), rows)
        else:
            yield _table(("Value", "Meaning"), [(f"`{one.value}`", comments.get(one.name, "")) for one in shape.cls])


def _shapes_in(kind: types.Type, found: dict[type, Any]) -> dict[type, Any]:
    """Add to `found` every Struct and enum that a type reaches, but for the causes, which have a page of their own."""
    inner: Sequence[types.Type] = ()
    match kind:
        case types.StructType() if kind.cls not in found:
            found[kind.cls] = kind
            inner = [field.type for field in kind.fields]
        case types.EnumType() if kind.cls is not Cause:
            found[kind.cls] = kind
        case types.UnionType():
            inner = kind.types
        case types.CollectionType():
            inner = [kind.item_type]
        case types.DictType():
            inner = [kind.value_type]
    for one in inner:
        _shapes_in(one, found)
    return found


def _type_name(kind: types.Type) -> str:
    match kind:
        case types.EnumType() if kind.cls is Cause:
            return "[cause](causes.md)"
        case types.StructType() | types.EnumType():
            return f"[{kind.cls.__name__}](#{kind.cls.__name__.lower()})"
        case types.UnionType():
            return " or ".join(map(_type_name, kind.types))
        case types.CollectionType():
            return f"list of {_type_name(kind.item_type)}"
        case types.DictType():
            return f"{_type_name(kind.value_type)} by name"
        case types.LiteralType():
            return " or ".join(f"`{value}`" for value in kind.values)
        case types.NoneType():
            return "null"
        case _:
            return _JSON_TYPES[type(kind)]


def _comments_of(cls: type) -> dict[str, str]:
    """Return, for each name that a class body declares, the comments between the statement before and its own end."""
    source = textwrap.dedent(inspect.getsource(cls))
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comment_on_line = {token.start[0]: token.string[1:].strip() for token in tokens if token.type == tokenize.COMMENT}
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.ClassDef)
    comments = {}
    first_line = definition.lineno + 1
    for statement in definition.body:
        lines = range(first_line, (statement.end_lineno or statement.lineno) + 1)
        first_line = lines.stop
        match statement:
            case ast.AnnAssign(target=ast.Name(name)) | ast.Assign(targets=[ast.Name(name)]):
                comments[name] = " ".join(comment_on_line[line] for line in lines if line in comment_on_line)
    return comments


def _causes_page() -> Iterator[str]:
    yield "# The causes of a miss"
    yield "pxcache tries these rules from the top, and names the first that applies. A cause may have several rules."
    yield _table(("Cause", "When it is named"), [(f"`{rule.cause}`", rule.description) for rule in RULES])
    yield "## What to do"
    yield _table(("Cause", "Advice"), [(f"`{cause}`", advice) for cause, advice in ADVICE.items()])


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file_name, text in pages().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8")
