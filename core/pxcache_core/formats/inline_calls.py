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
_PARAMETER = re.compile(r"<(?:parameter=(?P<named>\w{1,60})|(?P<bare>\w{1,60}))>")
_MOST_PARAMETERS = 20


def answered(reply: str, previous: Block | None, block: Block) -> Call | None:
    """Return the call in `reply` whose output `block` is, or None if the block is no output."""
    text = block.text
    if previous and previous.role == "user":
        return _cline_call(reply, text, previous.text)
    if not _OBSERVATION.match(text):
        return _cline_call(reply, text, "")
    # A person may well answer a code sample with "Observation: ...", so a fence asks for more evidence.
    if text.startswith(("<returncode>", "OBSERVATION:\n")) or text.rstrip().endswith(_SHELL_PROMPT):
        return command_in(reply)
    return _function_call(reply)


def _cline_call(reply: str, text: str, text_before: str) -> Call | None:
    """Return the call that Cline answers with `text`. It sends its header and the output as one text or as two."""
    header = _CLINE_HEADER.match(text)
    if header and header.end() == len(text):
        return None
    header = header or _CLINE_HEADER.fullmatch(text_before)
    if not header or text.startswith("<environment_details>") or any(tag in text for tag in _CLINE_TYPED):
        return None
    _, found, rest = reply.partition(f"<{header[1]}>")
    if not found:
        return None
    return Call(header[1], reply, _parameters(rest))


def command_in(reply: str) -> Call | None:
    """Return the command that a reply spells out as a function or in a fence."""
    return _function_call(reply) or _fenced_command(reply)


def _function_call(reply: str) -> Call | None:
    found = _FUNCTION.search(reply)
    if not found:
        return None
    return Call(found[1], reply, _parameters(reply[found.end() :]))


def _fenced_command(reply: str) -> Call | None:
    before, closed, _ = reply.rpartition("\n```")
    opened = before.rfind("```bash\n")
    if opened < 0:
        opened = before.rfind("```")
    if not closed or opened < 0:
        return None
    return Call("bash", reply, {"command": before[opened:].partition("\n")[2]})


def _parameters(text: str) -> dict[str, str]:
    """Return the arguments that are written as `<parameter=name>value</parameter>` or as `<name>value</name>`."""
    parameters = {}
    at = 0
    for _ in range(_MOST_PARAMETERS):
        tag = _PARAMETER.search(text, at)
        if tag is None:
            break
        at = text.find(f"</{tag['bare'] or 'parameter'}>", tag.end())
        if at < 0:
            break
        parameters[tag["named"] or tag["bare"]] = text[tag.end() : at]
    return parameters
