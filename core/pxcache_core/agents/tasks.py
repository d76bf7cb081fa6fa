"""Recognises the requests with which an agent does something other than its main work.

It makes some on the side, for titles, routing and permission checks. With another it has its history summarised, in
order to go on from the summary.
"""

import re

from pxcache_core.prompt.blocks import Kind, Prompt

_SIDE_TASK = re.compile(
    r"(?:generate|write|create)\w{0,3} (?:\S{1,20} ){0,6}title|title generator|new conversation topic"
    r"|(?:task|model) rout(?:er|ing)|security monitor|permission (?:check|classifier)|command prefix|policy_spec"
)
_SUMMARY_TASK = re.compile(
    r"\bsummari[sz](?:e|es|ing|ation|er)\b[^\n]{0,160}?\b(?:conversation|chat history|session|transcript)"
    r"|\b(?:create|write|produce|provide|generate)\b[^\n]{0,60}?\bsummary\b[^\n]{0,40}?\b(?:conversation|session)"
    r"|context checkpoint compaction|prompt for continuing our conversation|<state_snapshot>",
    re.IGNORECASE,
)
_SUMMARY_CUES = ("summar", "compaction", "continuing our", "<state_snapshot>")  # each such task holds one
_TASK_CHARS = 600  # a task is stated within so many characters of the edge of a text
_LONGEST_SIDE_PROMPT = 6000


def is_side_request(prompt: Prompt, *, has_parent: bool) -> bool:
    """Return whether a request is outside the agent's main loop, which has tools or at least asks for free text."""
    if prompt.continues or prompt.has_tools:
        return False
    if prompt.structured and _own_size(prompt, has_parent) < _LONGEST_SIDE_PROMPT:
        return True
    return any(_SIDE_TASK.search(block.text[:_TASK_CHARS].lower()) for block in prompt.system)


def _own_size(prompt: Prompt, has_parent: bool) -> int:
    """Return the size of a prompt, without its messages if those are an agent's history.

    An application that asks for JSON about a long document, or after many examples, has a prefix worth caching.
    """
    if has_parent or any(block.kind is Kind.RESULT for block in prompt.blocks):
        return sum(block.size for block in prompt.system)
    return sum(block.size for block in prompt.blocks)


def asks_for_summary(prompt: Prompt) -> bool:
    """Return whether the request's task is to summarise a conversation.

    The task is at either end of the last message, or else it opens the system prompt of a request without tools.
    """
    passages = []
    if not prompt.has_tools:
        passages += [block.text[:_TASK_CHARS] for block in prompt.system]
    texts = [block.text for block in prompt.newest_turn if block.kind is Kind.TEXT]
    if texts:
        passages += [texts[-1][:_TASK_CHARS], texts[-1][-_TASK_CHARS:]]
    return any(map(_is_summary_task, passages))


def _is_summary_task(passage: str) -> bool:
    lowered = passage.lower()
    return any(cue in lowered for cue in _SUMMARY_CUES) and bool(_SUMMARY_TASK.search(passage))
