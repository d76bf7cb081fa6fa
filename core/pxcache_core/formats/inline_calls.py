"""Agents that write commands into their replies and send the output back as a user message.

Text counts as output only if it has the agent's wrapper and the reply before it holds a command in that agent's
style, so that a person who types or pastes a wrapper is left alone.
"""

import re

from pxcache_core.prompt.blocks import Block, Call

_OBSERVATION = re.compile(r"<returncode>-?\d+</returncode>|OBSERVATION:|Observation:|EXECUTION RESULT of \[")
_SHELL_PROMPT = "\nbash-$"  # ends each of SWE-agent's observations
_CLINE_HEADER = re.compile(r"\[(\w{1,60})(?: .{0,2000}?)?\] Result:", re.DOTALL)  # it quotes the whole command
_CLINE_TYPED = ("<feedback>", "<user_message>", "<answer>")
_FUNCTION = re.compile(r"<function=([\w.-]{1,60})>")
_PARAMETER = re.compile(r"<(?:parameter=(\w{1,60})|(\w{1,60}))>")
_MOST_PARAMETERS = 20


def answered(reply: str, previous: Block | None, block: Block) -> Call | None:
    """Return the call in `reply` whose output `block` is, or None if the block is no output."""
    text = block.text
    if _OBSERVATION.match(text) and (previous is None or previous.role != "user"):
        # A person may well answer a code sample with "Observation: ...", so a fence asks for more evidence.
        wrapped = text.startswith(("<returncode>", "OBSERVATION:\n")) or text.rstrip().endswith(_SHELL_PROMPT)
        return _function_call(reply) or (_fenced_command(reply) if wrapped else None)
    # Cline sends its header and the output as one text or as two.
    header = _CLINE_HEADER.match(text)
    if header and header.end() == len(text):
        return None
    if not header and previous and previous.role == "user":
        header = _CLINE_HEADER.fullmatch(previous.text)
    if header and not text.startswith("<environment_details>") and not any(tag in text for tag in _CLINE_TYPED):
        _, found, rest = reply.partition(f"<{header[1]}>")
        return Call(header[1], reply, _parameters(rest)) if found else None
    return None


def command_in(reply: str) -> Call | None:
    """Return the command that a reply spells out as a function or in a fence."""
    return _function_call(reply) or _fenced_command(reply)


def _function_call(reply: str) -> Call | None:
    found = _FUNCTION.search(reply)
    return Call(found[1], reply, _parameters(reply[found.end() :])) if found else None


def _fenced_command(reply: str) -> Call | None:
    before, closed, _ = reply.rpartition("\n```")
    opened = before.rfind("```bash\n")
    if opened < 0:
        opened = before.rfind("```")
    if not closed or opened < 0:
        return None
    return Call("bash", reply, {"command": before[opened:].partition("\n")[2]})


def _parameters(text: str) -> dict[str, str]:
    parameters, at = {}, 0
    for _ in range(_MOST_PARAMETERS):
        tag = _PARAMETER.search(text, at)
        end = text.find("</parameter>" if tag[1] else f"</{tag[2]}>", tag.end()) if tag else -1
        if tag is None or end < 0:
            break
        parameters[tag[1] or tag[2]], at = text[tag.end() : end], end
    return parameters
