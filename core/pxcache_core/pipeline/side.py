"""Recognises requests that an agent makes on the side: titles, routing and permission checks."""

import re

from pxcache_core.prompt import Prompt

_SIDE_TASK = re.compile(
    r"(?:generate|write|create)\w{0,3} (?:\S{1,20} ){0,6}title|title generator|new conversation topic"
    r"|(?:task|model) rout(?:er|ing)|security monitor|permission (?:check|classifier)|command prefix|policy_spec"
)
_OPENING_CHARS = 600
_LONGEST_SIDE_PROMPT = 6000


def is_side_request(prompt: Prompt) -> bool:
    """An agent's main loop has tools, or at least asks for free text."""
    if prompt.tools or prompt.continues:
        return False
    # An application that asks for JSON under long instructions has a prefix worth caching.
    if prompt.structured and sum(len(block.text) for block in prompt.system) < _LONGEST_SIDE_PROMPT:
        return True
    return any(_SIDE_TASK.search(block.text[:_OPENING_CHARS].lower()) for block in prompt.system)
