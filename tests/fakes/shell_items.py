"""Requests in which the model uses Responses' `shell` tool."""

from tests.fakes.conversation import compact, random_id

URL = "https://api.openai.com/v1/responses"
OPENING = [{"type": "message", "role": "user", "content": "Fix the failing test."}]


def chunk(stdout="", stderr="", exit_code=0):
    """An `exit_code` of None is a timeout."""
    outcome = {"type": "timeout"} if exit_code is None else {"type": "exit", "exit_code": exit_code}
    return {"stdout": stdout, "stderr": stderr, "outcome": outcome}


def shell(items, commands, *chunks, **call_fields):
    """`items` with one more call and its output."""
    ident = random_id(len(items), commands)
    call = {"type": "shell_call", "call_id": ident, "action": {"commands": commands}, **call_fields}
    return [
        *items,
        call,
        {"type": "shell_call_output", "call_id": ident, "max_output_length": 10**5, "output": [*chunks]},
    ]


def body(items, **fields):
    return compact({"model": "gpt-5.6-sol", "tools": [{"type": "shell"}], "input": items, **fields})
