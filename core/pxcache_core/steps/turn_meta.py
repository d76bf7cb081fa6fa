"""Sends a turn-metadata block that has not changed as a reference to the last full one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256

from pxcache_core.agents.content import tagged_spans
from pxcache_core.prompt.blocks import Kind
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, Final, NewBlock, Step
from pxcache_core.store.records import TURN_META, Form, Pointer


@dataclass(frozen=True)
class TurnMetaOptions(Options):
    heading = "Repeats and turn metadata"

    turn_meta: bool = described(True, "Send an unchanged turn-metadata block as a reference.", observe=False)
    turn_meta_tags: tuple[str, ...] = described(("turn_meta",), "The tags of turn-metadata blocks.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for tag in self.turn_meta_tags:
            if not re.fullmatch(r"[A-Za-z][\w-]*", tag):
                raise ValueError(f"turn_meta_tags must be bare tag names such as turn_meta, not {tag!r}")


def run(new: NewBlock, form: Form, options: TurnMetaOptions, context: Context) -> Form | Final[Form]:
    block = new.block
    if block.kind is not Kind.TEXT or block.fixed:
        return form
    if not any(_first_block(block.text, tag) for tag in options.turn_meta_tags):
        return form
    if context.may_point:
        text, pointers = _with_references(block.text, options.turn_meta_tags, context.index.turn_meta)
        if pointers:
            return Final(Form((TURN_META,), text=text, pointers=pointers))
    return Final(Form(reason="turn metadata in full"))


def _first_block(text: str, tag: str) -> slice | None:
    return next(tagged_spans(text, tag), None)


def _with_references(
    text: str, tags: Iterable[str], latest: Mapping[str, tuple[str, Pointer]]
) -> tuple[str, tuple[Pointer, ...]]:
    """Return `text` with references for the blocks that equal `latest`: each tag's last full block, and its place."""
    pointers = []
    for tag in tags:
        place = _first_block(text, tag)
        if place is None or tag not in latest:
            continue
        block, pointer = latest[tag]
        sha = sha256(block.encode()).hexdigest()[:16]
        reference = f'<{tag.upper()}_REF sha="{sha}" original_chars="{len(block)}" />'
        if text[place] == block and len(reference) < len(block):
            text = text[: place.start] + reference + text[place.stop :]
            pointers.append(pointer)
    return text, tuple(pointers)


STEP = Step(TURN_META, TurnMetaOptions, run)
