"""Keeps a prefix that the client disturbs without meaning to: reordered tools, and a clock in the system prompt."""

from collections import Counter
from collections.abc import Sequence

from pxcache_core.environment import segments, steady
from pxcache_core.jsonio import dumps, parse
from pxcache_core.prompt import SIGNATURE

SUPERSEDED = (
    f"{SIGNATURE}: the session details at the top are current again; earlier updates from this proxy are out of date.]"
)

_UPDATE = f"{SIGNATURE}: not from the user. These session details have changed; their current values are:]"


def same_tools(first: Sequence[str], now: Sequence[str]) -> bool:
    """Whether only the order differs, of the tools or of the keys inside them."""
    return len(first) == len(now) and (sorted(first) == sorted(now) or _canonical(first) == _canonical(now))


def _canonical(tools: Sequence[str]) -> list[bytes]:
    return sorted(dumps(parse(tool.encode()).value, sort_keys=True) for tool in tools)


def drift(first: Sequence[str], now: Sequence[str]) -> dict[str, str] | None:
    """The segments that differ from the first-seen prompt, by place. None if any difference may be an instruction."""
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
                if not (was.is_block and is_now.is_block) and steady(was.text) != steady(is_now.text):
                    return None
                changed[f"{block}:{at}"] = is_now.text
    return changed


def update(first: Sequence[str], told: dict[str, str], current: dict[str, str]) -> str:
    """The note that brings the model from what it was last told to the current values; empty if it has them."""
    places = [place for place in told | current if told.get(place) != current.get(place)]
    if not places:
        return ""
    seen = {f"{block}:{at}": part.text for block, text in enumerate(first) for at, part in enumerate(segments(text))}
    was, now = seen | told, seen | current
    return "\n".join([_UPDATE, *(line for place in places for line in _changed_lines(was[place], now[place]))])


def _changed_lines(was: str, now: str) -> list[str]:
    """Single lines can replace labelled lines only; a list, such as of changed files, must be given whole."""
    old, new = was.split("\n"), now.split("\n")
    changed = [(one, other) for one, other in zip(old, new, strict=False) if one != other]
    labels = Counter(map(_label, old))
    labelled = all(":" in one and _label(one) == _label(other) and labels[_label(one)] == 1 for one, other in changed)
    return [other for _, other in changed] if len(old) == len(new) and labelled else new


def _label(line: str) -> str:
    return line.partition(":")[0]


def without_environment(system: Sequence[str]) -> tuple[tuple[str, ...], str]:
    """The system prompt with its environment blocks taken out, and the note that carries them instead."""
    texts, moved = [], []
    for text in system:
        parts = list(segments(text))
        moved += [part.text for part in parts if part.is_block]
        texts.append(
            "\n".join(f"{SIGNATURE}: given after the user's message]" if p.is_block else p.text for p in parts)
        )
    label = f"{SIGNATURE}: not from the user. Details of this session:]"
    return tuple(texts), "\n".join([label, *moved]) if moved else ""
