"""Write the generated pages in docs/reference: the commands, the options, an event's fields and the causes of a miss.

A command's texts are those of its `--help`. An option's text is its declared summary. A field's text is the comment
above its line or at the end of it. A cause's texts are those of its rules.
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

import click
from msgspec import inspect as types

from pxcache_addon import cli
from pxcache_addon.proxy.config import OWN_OPTIONS
from pxcache_addon.proxy.options import PREFIX
from pxcache_addon.reporting.words import cause_phrase, listed
from pxcache_core.diagnostics.cause_rules import RULES
from pxcache_core.diagnostics.causes import ADVICE, Cause
from pxcache_core.diagnostics.event import EVENT_VERSION, Event
from pxcache_core.steps.settings import GROUPS, OPTIONS, PROFILES, Settings

FOLDER = Path(__file__).resolve().parents[1] / "docs" / "reference"

_NOTICE = "<!-- scripts/write_reference.py writes this page from the code. Do not edit it by hand. -->"
_NUMBERS_FOR_USERS = {"holdout_percent"}  # every other number of the steps is a threshold
_JSON_TYPES = {types.StrType: "text", types.IntType: "integer", types.FloatType: "number", types.BoolType: "boolean"}

_ABOUT_COMMANDS = """\
`pxcache COMMAND --help` prints the same. `--set` takes [an option](options.md), with or without its prefix
`pxcache_`. A WHEN is a date, a local time such as `2026-03-31T09:00`, or a span ago such as `90m`, `12h`, `7d` or `2w`.
A file may be gzipped, in UTF-8, UTF-16 or UTF-32. [Outputs](outputs.md#--json) describes the JSON.

The exit status is 0 when done, 1 for a command's own verdict, 2 for bad input or a failed call, 70 for a bug in
pxcache, and 141 for a closed pipe."""

_ABOUT_OPTIONS = """\
Most people need only `pxcache_profile`, which is `observe`, `lossless`, `balanced` (the default) or `max`. A profile is
a set of defaults, and an option that you set wins over it.

Give an option as `--set NAME=VALUE`, put it in `~/.mitmproxy/config.yaml`, or change it in mitmweb while the proxy
runs. A change applies only to what has not been sent yet. A wrong value or name is refused.

A switch that the profile sets takes `on`, `off` or `auto`, which leaves it to the profile; `true` and `false` work too.
For a list, repeat `--set` or use commas. `pxcache_pin_patterns` is never split at commas."""


def pages() -> dict[str, str]:
    """Return the text of each page by its file name."""
    parts = {
        "commands.md": _commands_page(),
        "options.md": _options_page(),
        "events.md": _events_page(),
        "causes.md": _causes_page(),
    }
    return {name: "\n\n".join([_NOTICE, *paragraphs]) + "\n" for name, paragraphs in parts.items()}


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (headings, *rows)]
    lines.insert(1, "|---" * len(headings) + "|")
    return "\n".join(lines)


def _commands_page() -> Iterator[str]:
    yield "# Commands"
    yield _table(("Command", "Does"), [(f"[`{name}`](#{name})", summary) for name, summary in cli.COMMANDS.items()])
    yield _ABOUT_COMMANDS
    group = click.Context(cli.main, info_name="pxcache")
    for name in cli.COMMANDS:
        command = cli.main.get_command(group, name)
        assert command is not None
        context = click.Context(command, parent=group, info_name=name)
        yield f"## {name}"
        yield f"`{' '.join([context.command_path, *command.collect_usage_pieces(context)])}`"
        yield from _help_paragraphs(command)
        records = [one.get_help_record(context) for one in command.params if isinstance(one, click.Option)]
        rows = [(f"`{usage}`", " ".join(text.split())) for usage, text in filter(None, records)]
        yield _table(("Option", "Meaning"), rows)


def _help_paragraphs(command: click.Command) -> Iterator[str]:
    for paragraph in inspect.cleandoc(command.help or "").split("\n\n"):
        if paragraph.startswith("\b"):  # click's mark for lines that must not be wrapped
            yield f"```text{paragraph[1:]}\n```"
        else:
            yield paragraph


def _options_page() -> Iterator[str]:
    yield "# Options"
    yield _ABOUT_OPTIONS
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
        "that has its\ndefault value. Later releases may add fields. [Outputs](outputs.md#the-event-log) shows how to "
        "read the log."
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
    yield (
        "A cause is `certain` if the requests, a log or the provider show it, and `likely` if the token counts and "
        "something else point to it. It is `possible` if it fits, but so would another."
    )
    rows = [(f"`{rule.cause}`", rule.description, rule.certainty.value) for rule in RULES]
    yield _table(("Cause", "When it is named", "How sure"), rows)
    yield "## What to do"
    yield _table(("Cause", "Advice"), [(f"`{cause}`", advice) for cause, advice in ADVICE.items()])
    renamed = [f'`{cause}` as "{cause_phrase(cause)}"' for cause in Cause if cause_phrase(cause) != cause]
    yield f"Events and JSON hold these names. The terminal and the pages show {listed(renamed)}."


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for file_name, text in pages().items():
        (FOLDER / file_name).write_text(text, encoding="utf-8")
