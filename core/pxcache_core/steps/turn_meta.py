"""Sends a turn-metadata block that has not changed as a reference to the last full one."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from hashlib import sha256

from pxcache_core.agents.content import tagged_spans
from pxcache_core.prompt.blocks import Kind
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, Final, NewBlock, Step
from pxcache_core.store.records import Form, Pointer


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
    block, tags = new.block, options.turn_meta_tags
    if block.kind is not Kind.TEXT or block.fixed or not any(next(tagged_spans(block.text, t), None) for t in tags):
        return form
    if context.may_point and (short := shorten(block.text, tags, context.index.turn_meta)):
        return Final(Form((STEP.name,), text=short[0], pointers=short[1]))
    return Final(Form(reason="turn metadata in full"))


def shorten(
    text: str, tags: Iterable[str], latest: Mapping[str, tuple[str, Pointer]]
) -> tuple[str, tuple[Pointer, ...]] | None:
    """Return `text` with references for the blocks that equal `latest`: each tag's last full block, and its place."""
    pointers = []
    for tag in tags:
        place = next(tagged_spans(text, tag), None)
        if place and tag in latest and latest[tag][0] == (block := text[place]):
            sha = sha256(block.encode()).hexdigest()[:16]
            reference = f'<{tag.upper()}_REF sha="{sha}" original_chars="{len(block)}" />'
            if len(reference) < len(block):
                text = text[: place.start] + reference + text[place.stop :]
                pointers.append(latest[tag][1])
    return (text, tuple(pointers)) if pointers else None


STEP = Step("turn_meta", TurnMetaOptions, run)
