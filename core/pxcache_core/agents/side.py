"""Recognises requests that an agent makes on the side: titles, routing and permission checks."""

import re

from pxcache_core.prompt.blocks import Kind, Prompt

_SIDE_TASK = re.compile(
    r"(?:generate|write|create)\w{0,3} (?:\S{1,20} ){0,6}title|title generator|new conversation topic"
    r"|(?:task|model) rout(?:er|ing)|security monitor|permission (?:check|classifier)|command prefix|policy_spec"
)
_OPENING_CHARS = 600
_LONGEST_SIDE_PROMPT = 6000


def is_side_request(prompt: Prompt, *, has_parent: bool) -> bool:
    """Return whether a request is outside the agent's main loop, which has tools or at least asks for free text."""
    if prompt.tools or prompt.continues:
        return False
    if prompt.structured and _own_size(prompt, has_parent) < _LONGEST_SIDE_PROMPT:
        return True
    return any(_SIDE_TASK.search(block.text[:_OPENING_CHARS].lower()) for block in prompt.system)


def _own_size(prompt: Prompt, has_parent: bool) -> int:
    """Return the size of a prompt, without its messages if those are an agent's history.

    An application that asks for JSON about a long document, or after many examples, has a prefix worth caching.
    """
    quotes_agent = has_parent or any(block.kind is Kind.RESULT for block in prompt.blocks)
    return sum(block.size for block in (prompt.system if quotes_agent else prompt.blocks))
