"""The manual's example works as it says: one new file and one list entry, in a copy of the core."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
RED = "\x1b[31mFAILED\x1b[0m"
CLIENT = """
import json, sys
from pxcache_core import MemoryLedger, transform

body, results = sys.stdin.read(), []
for options in ({}, {"colours": False}, {"profile": "lossless"}):
    sent = transform(body, MemoryLedger(), now=0, url="https://api.openai.com/v1/chat/completions", **options)
    steps = sent.settle({"usage": {"prompt_tokens": 50}})["steps"]
    results.append([json.loads(sent.body)["messages"][-1]["content"], steps])
print(json.dumps(results))
"""


def test_the_manuals_step_takes_one_file_and_one_list_entry(tmp_path):
    [example] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text("utf-8"), re.DOTALL)
    steps = shutil.copytree(ROOT / "core/pxcache_core", tmp_path / "pxcache_core") / "steps"
    (steps / "colours.py").write_text(example)
    with (steps / "__init__.py").open("a") as lists:
        lists.write("from pxcache_core.steps import colours\nBLOCK_STEPS.append(colours.STEP)\n")
    call = {"id": "call_1", "type": "function", "function": {"name": "Bash", "arguments": '{"command": "pytest"}'}}
    messages = [
        {"role": "user", "content": "Run the tests."},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": RED},
    ]

    printed = subprocess.check_output(
        [sys.executable, "-c", CLIENT],
        input=json.dumps({"model": "gpt-5.5", "messages": messages}).encode(),
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
    )

    assert json.loads(printed) == [["FAILED", ["colours"]], [RED, []], [RED, []]]
