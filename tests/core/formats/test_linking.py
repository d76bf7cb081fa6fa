import pytest

from pxcache_core import formats
from pxcache_core.formats.linking import link
from pxcache_core.prompt.blocks import Call, Kind

FENCED = "THOUGHT: look.\n\n```bash\ncat a.py\n```"
FUNCTION = "<function=bash>\n<parameter=command>cat a.py</parameter>\n</function>"
CLINE = "<read_file>\n<path>a.py</path>\n</read_file>"
RUN = "<execute_command>\n<command>cd a\nmake</command>\n</execute_command>"
HEADER = "[read_file for 'a.py'] Result:"
BASH, READ = ("bash", {"command": "cat a.py"}), ("read_file", {"path": "a.py"})


def linked(messages, *earlier):
    blocks = formats.ANTHROPIC.read({"messages": messages}).blocks
    link(blocks, *earlier)
    return blocks


@pytest.mark.parametrize(
    ("reply", "texts", "calls"),
    [
        (FENCED, ["<returncode>0</returncode>\n<output>\nx\n</output>"], [BASH]),
        (FENCED, ["OBSERVATION:\nx"], [BASH]),
        (FENCED, ["Observation: x\n(Open file: n/a)\nbash-$"], [BASH]),
        (FUNCTION, ["Observation: x"], [BASH]),
        (FUNCTION, ["EXECUTION RESULT of [bash]:\nx"], [BASH]),
        (CLINE, [f"{HEADER}\nx"], [READ]),
        (RUN, ["[execute_command for 'cd a\nmake'] Result:\nx"], [("execute_command", {"command": "cd a\nmake"})]),
        (CLINE, [HEADER, "x", "<environment_details>"], [None, READ, None]),
        (FENCED, ["<returncode>0</returncode>", "<returncode>1</returncode> is what I get"], [BASH, None]),
        (FENCED, ["Observation: that crashes on my machine."], [None]),
        (FENCED, ["I got <returncode>1</returncode>"], [None]),
        ("What did it print?", ["<returncode>1</returncode>"], [None]),
        ("What did it print?", [f"{HEADER}\nx"], [None]),
        (CLINE, [HEADER, "Denied. <feedback>use b.py</feedback>"], [None, None]),
    ],
)
def test_output_in_a_user_message_is_a_result_but_typed_words_are_not(reply, texts, calls):
    content = [{"type": "text", "text": text} for text in texts]
    _, *blocks = linked([{"role": "assistant", "content": reply}, {"role": "user", "content": content}])
    assert [block.call and (block.call.name, block.call.arguments) for block in blocks] == calls
    assert [block.kind for block in blocks] == [Kind.RESULT if call else Kind.TEXT for call in calls]


def test_a_delta_meets_the_calls_of_the_response_that_it_continues():
    result = {"type": "tool_result", "tool_use_id": "a", "content": "x"}
    blocks = linked([{"role": "user", "content": [result, result]}], {"a": Call("Read", "{}")}, "", 7)
    assert [(block.call.name, block.turn) for block in blocks] == [("Read", 7)] * 2


def test_a_call_that_was_never_answered_does_not_claim_a_later_result():
    def ask(name):
        return {"role": "assistant", "content": [{"type": "tool_use", "id": "0", "name": name, "input": {}}]}

    answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "0"}]}
    result = linked([ask("Bash"), {"role": "user", "content": "Stop"}, ask("Read"), answer])[-1]
    assert (result.call.name, result.turn) == ("Read", 2)
