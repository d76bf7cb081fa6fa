import argparse
import difflib
import gzip
import inspect
import json
from pathlib import Path

import pytest

from pxcache_core.agents.source_code import is_source

SAMPLES = Path(__file__).parents[2] / "samples" / "output"
PYTHON = inspect.getsource(argparse)
SOURCES = {
    "c": "#include <a.h>\n/* Adds. */\nint add(int a)\n{\n    return a + 1;\n}\n",
    "go": 'func add(a int) error {\n\tb := a + 1\n\tlog.Print("ERROR: no")\n\treturn nil\n}\n',
    "rust": "#[test]\nfn adds() {\n    let a = 1;\n    assert_eq!(a, 1);\n}\n",
    "ruby": "class Cart\n  def total\n    items.sum\n  end\nend\n",
    "shell": 'for f in *; do\n  name="$f"\n  cp "$f" out\ndone\n',
    "sql": "SELECT id, name\nFROM users\nWHERE id > 3;\n",
    "css": ".cart {\n  color: red;\n}\n",
    "html": '<div class="cart">\n  <p>Total</p>\n</div>\n',
    "haskell": "total :: [Int] -> Int\ntotal = sum\nimport Data.List\n",
    "lisp": "(defn total [cart]\n  (let [n 1]\n    (+ n 1)))\n",
}


@pytest.mark.parametrize("gutter", ["", "{:6}\t", "{:4}→", "{}: ", "{} | "])
@pytest.mark.parametrize("language", ["python", *SOURCES])
def test_code_is_source_with_or_without_line_numbers(language, gutter):
    lines = (PYTHON if language == "python" else SOURCES[language] * 9).splitlines()
    assert is_source("\r\n".join(gutter.format(number) + line for number, line in enumerate(lines, 1)))


def test_a_patch_is_source_whatever_it_changes():
    old = [f"Sentence {number} of the guide." for number in range(90)]
    patch = "\n".join(difflib.unified_diff(old, old[::2], "a/guide.md", "b/guide.md", lineterm=""))
    assert is_source(f"commit 1a2b3c4d\nAuthor: A <a@example.com>\n\n    Shorten the guide\n\n{patch}")
    assert not is_source("test passed\n" * 300 + patch)


@pytest.mark.parametrize("tool", ["pytest", "go", "gcc", "cargo", "npm", "git"])
def test_what_real_tools_print_is_not_source(tool):
    assert not is_source(gzip.decompress((SAMPLES / f"{tool}.txt.gz").read_bytes()).decode())


@pytest.mark.parametrize(
    "text",
    [
        "10:00:01 retry(3);\n",
        "import of table users finished\n",
        'Traceback (most recent call last):\n  File "a.py", line 1, in f\n    x = g(1)\nKeyError: 1\n',
        "    def test_a():\n        x = f(1)\n        y = g(x)\n>       assert y\nE       assert 0\n",
        "error[E0308]: mismatched types\n --> a.rs:2:5\n  |\n2 |     let a: u8 = b;\n  |                 ^\n",
        "java.lang.Error: no\n\tat a.B.c(B.java:3)\n",
        "src/a.c:12:    int a = 1;\n",
        "A guide in plain words, which says how to start (briefly).\n",
        json.dumps([{"a": [1, {"b": 2}]}], indent=2) + "\n",
        "",
    ],
)
def test_logs_reports_prose_and_json_are_not_source(text):
    assert not is_source(text * 40)


def test_a_text_of_megabytes_is_judged_like_a_short_one():
    code = inspect.getsource(argparse) * 12
    log = "".join(f"tests/test_a.py::test_{number} PASSED\n" for number in range(40_000))
    one_hunk = "@@ -0,0 +1,40000 @@\n" + "+some added words\n" * 40_000
    assert is_source(code)
    assert is_source(one_hunk)
    assert not is_source(log)
    assert not is_source(code[:50_000] + log)
