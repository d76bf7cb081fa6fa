"""Finds the notices that a client puts into a tool's result: words for the model, such as a folder's rules."""

import re

_TAGS = (
    *("system-reminder", "system_reminder", "total_tokens", "task-notification", "hook_context"),
    *("environment_details", "user_message", "feedback", "INSTRUCTIONS", "skill_content", "activated_skill"),
)
_CLOSINGS = {f"<{tag}": f"</{tag}>" for tag in _TAGS} | {
    "--- Newly Discovered Project Context ---": "--- End Project Context ---"  # Gemini CLI
}
_ANY_OPENING = "|".join(map(re.escape, _CLOSINGS))
# A mark counts at the edge of a line only, so that code and prose which mention it stay output.
_MARK = re.compile(
    rf"(?:\A|\n)(?P<opening>{_ANY_OPENING})(?![\w-])|(?P<attached><system-reminder)>\n"
    rf"|(?P<closing>{'|'.join(map(re.escape, _CLOSINGS.values()))})(?=[ \t\r]{{0,9}}(?:\n|\Z))"
)
_COUNTER_WORDS = frozenset(
    {"system", "reminder", "total", "token", "tokens", "usage", "left", "remaining", "usd", "budget", "infinite"}
    | {"output", "turn", "session"}
)
_LONGEST_COUNTER = 200


def notice_spans(text: str) -> list[tuple[int, int]]:
    """Return the start and end of each notice, with the line break ahead of it.

    Rules may quote the marks themselves, so a notice runs from its first opening mark to the last closing mark that
    comes before the next notice. One that is never closed is no notice.
    """
    spans: list[tuple[int, int]] = []
    if not any(closing in text for closing in _CLOSINGS.values()):  # far quicker than the search for marks
        return spans
    starts: dict[str, int] = {}  # by closing mark
    last = ""  # the mark that closed the last notice
    for mark in _MARK.finditer(text):
        closing = mark["closing"]
        if not closing:
            starts.setdefault(_CLOSINGS[mark["opening"] or mark["attached"]], mark.start())
        elif closing in starts or closing == last:
            start = starts.pop(closing) if closing in starts else spans[-1][0]
            while spans and spans[-1][1] > start:  # it holds or overlaps those
                start = min(start, spans.pop()[0])
            spans.append((start, mark.end()))
            last = closing
    return spans


def is_counter(notice: str) -> bool:
    """Return whether a notice certainly only counts tokens or money: it has no word but those of such counters."""
    return len(notice) <= _LONGEST_COUNTER and _COUNTER_WORDS.issuperset(re.findall(r"[^\W\d_]+", notice.lower()))
