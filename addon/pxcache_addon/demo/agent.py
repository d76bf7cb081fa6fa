"""The demo's conversation: a coding agent fixes a rounding bug, and resends everything on each turn."""

import http.client
import json
import time
from contextlib import closing
from typing import NamedTuple

from pxcache_addon.demo import workspace
from pxcache_addon.demo.prompt import Call, Json, Prompt, Reply, require

MODEL = "claude-fable-5"

_MARKER = {"cache_control": {"type": "ephemeral"}}
_TIMEOUT_S = 60
_THINKING_S = 0.15  # pxcache drops a token count that comes later than the reply


class _AgentStep(NamedTuple):
    """One call of a tool, and its result."""

    tool: str
    arguments: Json
    result: str

    @property
    def label(self) -> str:
        first_argument = next(iter(self.arguments.values()))
        return f"{self.tool} {first_argument}"


def _read(path: str, functions: int) -> _AgentStep:
    lines = enumerate(workspace.source(path, functions).split("\n"), 1)
    return _AgentStep("Read", {"file_path": path}, "\n".join(f"{number}\t{line}" for number, line in lines))


def _test(run: int, *, failing: bool) -> _AgentStep:
    return _AgentStep("Bash", {"command": "pytest -v"}, workspace.run_of_tests(run, 420, failing))


def _edit(path: str) -> _AgentStep:
    change = {"old_string": '"0.01"))', "new_string": '"0.01"), ROUND_HALF_UP)'}
    return _AgentStep("Edit", {"file_path": path, **change}, f"{path} has been updated.")


def _tool(name: str, description: str, *arguments: str) -> Json:
    schema = {"type": "object", "properties": {argument: {"type": "string"} for argument in arguments}}
    return {"name": name, "description": description, "input_schema": schema}


_STEPS = (
    _test(1, failing=True),
    _read("shop/refunds.py", 50),
    _read("shop/prices.py", 40),
    _edit("shop/refunds.py"),
    _read("shop/refunds.py", 50),
    _test(2, failing=True),
    _read("shop/prices.py", 40),
    _edit("shop/prices.py"),
    _test(3, failing=False),
    _read("shop/refunds.py", 50),
    _AgentStep("close_ticket", {"ticket": "SHOP-42"}, "SHOP-42 is closed."),
)
TURN_LABELS = ("the prompt", *(step.label for step in _STEPS))  # what each request brings
_TOOLS = [
    _tool("Read", "Read a file, with line numbers.", "file_path"),
    _tool("Edit", "Replace text in a file.", "file_path", "old_string", "new_string"),
    _tool("Bash", "Run a shell command.", "command"),
]
_LATE_TOOL = _tool("close_ticket", "Close a ticket in the tracker.", "ticket")
_LATE_TOOL_TURN = 3  # a plug-in connects, which is the conversation's one cache miss


def model(prompt: Prompt) -> Reply:
    """Return the simulated model's next reply."""
    time.sleep(_THINKING_S)
    turn = sum(block.kind == "result" for block in prompt.blocks)
    if turn >= len(_STEPS):
        return Reply("Refunds now round half up, and the tests pass.")
    return Reply(calls=(Call(f"toolu_{turn:02}", _STEPS[turn].tool, _STEPS[turn].arguments),))


def converse(port: int) -> list[Json]:
    """Play the agent against a Messages API on loopback, and return each turn's usage."""
    system = [{"type": "text", "text": f"You are a coding agent.\n{workspace.handbook(120)}", **_MARKER}]
    history: list[Json] = []
    newest: Json = {"type": "text", "text": "Refunds are a cent short. Fix that and close SHOP-42."}
    usages = []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=_TIMEOUT_S)) as connection:
        for turn, step in enumerate([*_STEPS, None]):
            tools = _TOOLS if turn < _LATE_TOOL_TURN else [*_TOOLS, _LATE_TOOL]
            messages = [*history, {"role": "user", "content": [newest | _MARKER]}]
            body = {"model": MODEL, "max_tokens": 1024, "tools": tools, "system": system, "messages": messages}
            reply = _post(connection, body)
            usages.append(reply["usage"])
            history += [{"role": "user", "content": [newest]}, {"role": "assistant", "content": reply["content"]}]
            if step:
                newest = {"type": "tool_result", "tool_use_id": reply["content"][-1]["id"], "content": step.result}
    return usages


def _post(connection: http.client.HTTPConnection, body: Json) -> Json:
    connection.request("POST", "/v1/messages", json.dumps(body), {"content-type": "application/json"})
    response = connection.getresponse()
    answer = response.read()
    require(response.status == 200, f"the simulated provider answered {response.status}: {answer[:200]!r}")
    reply: Json = json.loads(answer)
    return reply
