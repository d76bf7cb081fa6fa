"""Draws the tool descriptions and the static part of the system prompt, leaving stubs in their place."""

import re
from collections.abc import Sequence
from typing import Any

from msgspec import structs

from pxcache_core.content import Bucket
from pxcache_core.environment import segments, steady
from pxcache_core.jsonio import Json, as_text, parse
from pxcache_core.ledger.records import Gate, HeadPart
from pxcache_core.prompt import SIGNATURE, Block
from pxcache_core.steps import imaging
from pxcache_core.steps.imaging import Painter
from pxcache_core.wire.base import definition

_SCHEMA_FIELDS = ("input_schema", "parameters", "parametersJsonSchema", "parameters_json_schema")
_SCHEMA_MAPS = ("properties", "$defs", "definitions", "patternProperties")
_SCHEMA_CHILDREN = ("items", "prefixItems", "anyOf", "oneOf", "allOf", "additionalProperties")
_SENTENCE_END = re.compile(r"(?<=[.!?])\s+|\n")
_MUST = re.compile(r"\bmust\b|\b(?:MUST|NEVER|ALWAYS|REQUIRED)\b|\bwill (?:error|fail|FAIL)\b")
_SHORTEST_DRAWN = 120  # a shorter description costs less than its stub
_LONGEST_IDENTITY = 200
_DEEPEST_SCHEMA = 20
_SEE_SHEET = "More in the tool reference images."
_SEE_PAGES = (
    f"{SIGNATURE}: the user's local proxy drew the rest of these session settings as the images that open the "
    "conversation, to save tokens. They apply as if written here.]"
)


def tool_sheet(part: HeadPart, blocks: Sequence[Block], painter: Painter) -> tuple[HeadPart, str]:
    """The part with its drawing if that pays, and the text drawn. Schemas keep their structure."""
    stubs, entries = [], []
    for text, block in zip(part.seen, blocks, strict=True):
        tool = parse(text.encode()).value
        entry = (
            "" if block.fixed or painter.is_pinned(definition(tool).get("name", ""), text) else _strip(definition(tool))
        )
        stubs.append(as_text(tool) if entry else text)
        entries += [entry] if entry else []
    floor = painter.settings.image_tools_min_chars
    return _drawn(part, stubs, "\n\n".join(entries), "the tool reference", floor, painter)


def system_pages(part: HeadPart, blocks: Sequence[Block], painter: Painter) -> tuple[HeadPart, str]:
    stubs, drawn = [], []
    floor = painter.settings.image_system_min_chars
    for text, block in zip(part.text or part.seen, blocks, strict=True):
        if block.fixed or len(text) < floor or painter.is_pinned("", text):
            stubs.append(text)
            continue
        first, *rest = segments(text)
        identity = [first.text] if len(first.text) <= _LONGEST_IDENTITY else []
        rest = rest if identity else [first, *rest]
        per_turn = [segment.is_block or steady(segment.text) != segment.text for segment in rest]
        drawn += [segment.text for segment, stays in zip(rest, per_turn, strict=True) if not stays]
        kept = [segment.text for segment, stays in zip(rest, per_turn, strict=True) if stays]
        stubs.append("\n".join([*identity, _SEE_PAGES, *kept]))
    return _drawn(part, stubs, "\n".join(drawn), "this session's settings", floor, painter)


def _drawn(
    part: HeadPart, stubs: list[str], text: str, what: str, floor: int, painter: Painter
) -> tuple[HeadPart, str]:
    if not text or len(text) < floor:
        return structs.replace(part, gate=Gate(imaging.BELOW_THRESHOLD, len(text))), ""
    left = "\n".join(stubs)
    removed = painter.text_tokens("\n".join(part.text or part.seen), Bucket.STATIC)
    removed -= painter.text_tokens(left, Bucket.STATIC)
    caption = painter.caption(what, text, text, left.__contains__)
    sketch = painter.sketch(text, caption, replaces=removed, bucket=Bucket.STATIC)
    if sketch.gate.verdict != imaging.IMAGED:
        return structs.replace(part, gate=sketch.gate), ""
    return structs.replace(part, stubs=tuple(stubs), drawing=painter.draw(sketch, text), gate=None), text


def _strip(tool: Json) -> str:
    """Take the long descriptions out of a tool, and return them as its entry on the sheet."""
    lines: list[str] = []
    description = tool.get("description")
    if isinstance(description, str) and len(description) >= _SHORTEST_DRAWN:
        opening = _SENTENCE_END.split(description.strip(), 1)[0][:_SHORTEST_DRAWN]
        tool["description"] = " ".join(dict.fromkeys([opening, *_rules(description), _SEE_SHEET]))
        lines.append(description)
        for name in _SCHEMA_FIELDS:
            _strip_schema(tool.get(name), "", lines, 0)
    return "\n".join([f"## {tool.get('name')}", *lines]) if lines else ""


def _strip_schema(schema: Any, path: str, lines: list[str], depth: int) -> None:
    if isinstance(schema, list):
        for member in schema:
            _strip_schema(member, path, lines, depth + 1)
    if not isinstance(schema, dict) or depth > _DEEPEST_SCHEMA:
        return
    description = schema.get("description")
    if isinstance(description, str):
        lines.append(f"- {path or 'input'}: {description}")
        del schema["description"]
        if rules := _rules(description):
            schema["description"] = " ".join(rules)
    for name in _SCHEMA_MAPS:
        for key, member in schema[name].items() if isinstance(schema.get(name), dict) else ():
            _strip_schema(member, f"{path}.{key}".lstrip("."), lines, depth + 1)
    for name in _SCHEMA_CHILDREN:
        _strip_schema(schema.get(name), path, lines, depth + 1)


def _rules(description: str) -> list[str]:
    """The sentences whose loss leads to failed calls, such as to read a file before editing it."""
    return [sentence.strip(" -*") for sentence in _SENTENCE_END.split(description) if _MUST.search(sentence)]
