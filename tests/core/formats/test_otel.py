import json

import pytest

from pxcache_core.formats import otel
from pxcache_core.prompt.jsonio import Unreadable

KEY = "gen_ai.input.messages"
MESSAGES = [
    {"role": "system", "parts": [{"type": "text", "content": "Rules"}]},
    {"role": "assistant", "parts": [{"type": "tool_call", "id": "a", "name": "read", "arguments": {"n": 1}}]},
    {"role": "tool", "parts": [{"type": "tool_call_response", "id": "a", "response": "x"}]},
]


@pytest.mark.parametrize(
    "trace",
    [
        MESSAGES,
        {KEY: MESSAGES},
        {"attributes": {KEY: json.dumps(MESSAGES)}},
        {"attributes": [{"key": KEY, "value": {"stringValue": json.dumps(MESSAGES)}}]},
    ],
)
def test_messages_are_found_bare_or_in_a_span(trace):
    assert otel.is_trace(trace)
    blocks = [(block.section, block.kind, block.text) for block in otel.read(trace).blocks]
    assert blocks == [("system", "system", "Rules"), ("messages", "call", '{"n":1}'), ("messages", "result", "x")]


@pytest.mark.parametrize("trace", [[{"role": "user"}], {KEY: "[{"}, {"attributes": [{"key": KEY, "value": {}}]}])
def test_unreadable_messages_are_not_taken_for_an_empty_prompt(trace):
    with pytest.raises(Unreadable, match="each needs a `role` and a list of `parts`"):
        otel.read(trace)
