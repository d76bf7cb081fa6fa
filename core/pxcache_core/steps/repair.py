"""Keeps a prefix that the client disturbs without meaning to: reordered tools, and a clock in the system prompt."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import structs

from pxcache_core.agents.environment import Segment, segments, steady
from pxcache_core.agents.identity import adds_identity, is_same_user, may_identify
from pxcache_core.agents.readings import instructions_in, without_readings
from pxcache_core.prompt.blocks import SIGNATURE
from pxcache_core.prompt.jsonio import dumps, parse
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, Final, HeadDraft, Step
from pxcache_core.store.records import Head

SUPERSEDED = (
    f"{SIGNATURE}: the session details at the top are current again; earlier updates from this proxy are out of date.]"
)

_UPDATE = f"{SIGNATURE}: not from the user. These session details have changed; their current values are:]"


@dataclass(frozen=True)
class RepairOptions(Options):
    heading = "The cache"

    repair: bool = described(
        True, "Keep the first-seen tool order and system prompt, and tell the model what changed.", observe=False
    )


class Change(NamedTuple):
    """A segment of the system prompt: as the model was last told, and as it is now."""

    was: Segment
    now: Segment


def run(draft: HeadDraft, options: RepairOptions, context: Context) -> HeadDraft | Final[HeadDraft]:
    """Keep the parent's head if it only drifted.

    When off, keep it only if the model has been told all the changes, or if bound thinking rests on an earlier repair.
    """
    own, earlier = draft.head, draft.earlier
    # A note follows the newest block of the chain, which must not lie ahead of thinking that is bound.
    follows_thinking = next(reversed(context.chain.keys), -1) >= context.frozen
    is_wanted = options.repair or (draft.was_repaired and context.has_bound_thinking)
    repairs = is_wanted and (follows_thinking or draft.note_waits)
    if earlier is None or not (own.tools is earlier.tools or (repairs and _only_reordered(earlier, own, context))):
        return draft
    first = earlier.system.seen
    current = drift(first, own.system.seen, draft.told if context.chain.is_legacy else ())
    if current is not None and (repairs or current == draft.told):
        changes = untold(first, draft.told, current)
        identifies = any(may_identify(change.was, change.now, own.system.seen) for change in changes)
        if not identifies or _goes_on_unscreened(draft, first, context):
            note = note_on(changes)
            return Final(structs.replace(draft, head=earlier, told=current, note=note, steps=draft.steps | {STEP.name}))
    return structs.replace(draft, head=structs.replace(own, tools=earlier.tools))


def _goes_on_unscreened(draft: HeadDraft, first: Sequence[str], context: Context) -> bool:
    """Return whether to repair even a change of identity, as the release did that began this conversation.

    That takes the conversation's own credential. Since users may share one, it also takes a need: bound thinking would
    be refused under the client's own head, or such a change has been repaired before.
    """
    if not draft.is_unscreened_owner:
        return False
    if context.has_bound_thinking:
        return True
    if any(may_identify(change.was, change.now, first) for change in untold(first, {}, draft.told)):
        return True
    return adds_identity((note.text.partition("\n")[2] for note in draft.notes), first)


def is_repairable(first: str, now: str) -> bool:
    """Return whether a system text differs from the first-seen one only in drift that identifies nobody."""
    return drift([first], [now]) is not None and is_same_user([first], [now])


def _only_reordered(first: Head, now: Head, context: Context) -> bool:
    """Return whether the tools only changed places. One that is not a plain member of the list may not."""
    tools = zip(context.prompt.tools, first.tools.seen, strict=False)
    return all(block.text == text for block, text in tools if block.fixed) and same_tools(
        first.tools.seen, now.tools.seen
    )


def same_tools(first: Sequence[str], now: Sequence[str]) -> bool:
    """Whether only the order differs, of the tools or of the keys inside them."""
    return len(first) == len(now) and (sorted(first) == sorted(now) or _canonical(first) == _canonical(now))


def _canonical(tools: Sequence[str]) -> list[bytes]:
    return sorted(dumps(parse(tool.encode()).value, sort_keys=True) for tool in tools)


def drift(first: Sequence[str], now: Sequence[str], repaired: Collection[str] = ()) -> dict[str, str] | None:
    """Return the segments that differ from the first-seen prompt, by place, or None if one may be an instruction.

    At the places in `repaired`, any date, id or environment line counts as drift. Ledger version 1 repaired those, and
    its conversations must go on as they began.
    """
    if len(first) != len(now):
        return None
    changed = {}
    for block, (old_text, new_text) in enumerate(zip(first, now, strict=True)):
        if old_text == new_text:
            continue
        old, new = list(segments(old_text)), list(segments(new_text))
        if len(old) != len(new):
            return None
        for at, (was, is_now) in enumerate(zip(old, new, strict=True)):
            if was != is_now:
                place = f"{block}:{at}"
                is_alike = (was.is_block and is_now.is_block) or steady(was.text) == steady(is_now.text)
                if not (place in repaired and is_alike) and _instructions(was) != _instructions(is_now):
                    return None
                changed[place] = is_now.text
    judged = [text for place, text in changed.items() if place not in repaired]
    return None if judged and _is_ambiguous(judged, now) else changed


def _instructions(segment: Segment) -> tuple[bool, list[str]]:
    """Return all of a segment that must stay the same for a change in it to be drift."""
    lines = instructions_in(segment.text) if segment.is_block else [segment.text]
    return segment.is_block, [without_readings(line) for line in lines]


def _is_ambiguous(changed: Sequence[str], now: Sequence[str]) -> bool:
    """Return whether a changed line shares its label with another value, as in a list of records.

    A prompt has only one present time, so such lines are not clocks, and a note could not say which of them it means.
    """
    by_label = {without_readings(line): line for line in changed}
    lines = (part.text for text in now for part in segments(text) if not part.is_block)
    return any(by_label.get(without_readings(line), line) != line for line in lines)


def as_told(first: Sequence[str], told: dict[str, str]) -> list[str]:
    """Return the first-seen system prompt with the values that the model was last told."""
    return [
        "\n".join(told.get(f"{block}:{at}", part.text) for at, part in enumerate(segments(text)))
        for block, text in enumerate(first)
    ]


def untold(first: Sequence[str], told: dict[str, str], current: dict[str, str]) -> list[Change]:
    """Return the segments whose current values the model has not been told."""
    places = [place for place in told | current if told.get(place) != current.get(place)]
    if not places:
        return []
    seen = {f"{block}:{at}": part for block, text in enumerate(first) for at, part in enumerate(segments(text))}
    changes = []
    for place in places:
        part = seen[place]
        was = Segment(told.get(place, part.text), part.is_block)
        now = Segment(current.get(place, part.text), part.is_block)
        changes.append(Change(was, now))
    return changes


def note_on(changes: Sequence[Change]) -> str:
    """Return the note that brings the model from what it was last told to the current values; empty if it has them."""
    lines = [line for change in changes for line in _changed_lines(change.was.text, change.now.text)]
    return "\n".join([_UPDATE, *lines]) if changes else ""


def _changed_lines(was: str, now: str) -> list[str]:
    """Single lines can replace labelled lines only; a list, such as of changed files, must be given whole."""
    old, new = was.split("\n"), now.split("\n")
    changed = [(one, other) for one, other in zip(old, new, strict=False) if one != other]
    labels = Counter(map(_label, old))
    labelled = all(":" in one and _label(one) == _label(other) and labels[_label(one)] == 1 for one, other in changed)
    return [other for _, other in changed] if len(old) == len(new) and labelled else new


def _label(line: str) -> str:
    return line.partition(":")[0]


STEP = Step("repair", RepairOptions, run, runs_when_off=True)
