"""Recognises the request with which an agent has its history summarised, in order to go on from the summary."""

import re

from pxcache_core.prompt.blocks import Kind, Prompt

_SUMMARY_TASK = re.compile(
    r"\bsummari[sz](?:e|es|ing|ation|er)\b[^\n]{0,160}?\b(?:conversation|chat history|session|transcript)"
    r"|\b(?:create|write|produce|provide|generate)\b[^\n]{0,60}?\bsummary\b[^\n]{0,40}?\b(?:conversation|session)"
    r"|context checkpoint compaction|prompt for continuing our conversation|<state_snapshot>",
    re.IGNORECASE,
)
_INSTRUCTION_CHARS = 600


def asks_for_summary(prompt: Prompt) -> bool:
    """Return whether the request's task is to summarise a conversation.

    The task is at either end of the last message, or else it opens the system prompt of a request without tools.
    """
    passages = []
    if not prompt.tools:
        passages += [block.text[:_INSTRUCTION_CHARS] for block in prompt.system]
    texts = [block.text for block in prompt.newest_turn if block.kind is Kind.TEXT]
    for text in texts[-1:]:
        passages += [text[:_INSTRUCTION_CHARS], text[-_INSTRUCTION_CHARS:]]
    return any(_SUMMARY_TASK.search(passage) for passage in passages)
