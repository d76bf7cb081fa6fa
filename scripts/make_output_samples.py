"""Runs real tools on generated projects, each with one failure at a random place, and stores what they print.

Usage: python scripts/make_output_samples.py [TOOL]...
It needs pytest, go, gcc, cargo, npm and git on the PATH, and no network.
"""

import gzip
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import product
from pathlib import Path

SAMPLES = Path(__file__).parent.parent / "tests" / "samples" / "output"
VERBS = "adds removes counts merges splits parses prints loads saves sorts finds checks copies moves locks joins"
NOUNS = "cart order price user token coupon invoice basket refund address parcel stock review ticket badge"
SUFFIXES = ("once", "twice")

Files = dict[str, str]
Project = tuple[Files, str]  # and the command to run in it


def pytest_project(names: list[str], broken: str) -> Project:
    body = "".join(f"def test_{name}():\n    assert total({41 if name == broken else 42}) == 42\n" for name in names)
    return {"test_cart.py": f"def total(n):\n    return n\n{body}"}, "pytest -v -p no:cacheprovider --no-header"


def go_project(names: list[str], broken: str) -> Project:
    body = "".join(
        f"func Test{name.title().replace('_', '')}(t *testing.T) {{\n\tif got := {41 if name == broken else 42}; "
        'got != 42 {\n\t\tt.Errorf("got %d, want 42", got)\n\t}\n}\n'
        for name in names
    )
    return {"go.mod": "module cart\n", "cart_test.go": f'package cart\nimport "testing"\n{body}'}, "go test -v"


def gcc_project(names: list[str], broken: str) -> Project:
    body = "".join(
        f"int {name}(void) {{\n    "
        f"{'return missing_total;' if name == broken else f'int spare_{name}; return 0;'}\n}}\n"
        for name in names
    )
    return {"cart.c": body}, "gcc -Wall -c cart.c"


def cargo_project(names: list[str], broken: str) -> Project:
    body = "".join(f"#[test]\nfn {name}() {{ assert_eq!({41 if name == broken else 42}, 42); }}\n" for name in names)
    manifest = '[package]\nname = "cart"\nversion = "0.1.0"\nedition = "2021"\n'
    return {"Cargo.toml": manifest, "src/lib.rs": body}, "cargo test --offline --lib -- --nocapture --test-threads=1"


def npm_project(names: list[str], broken: str) -> Project:
    body = "".join(
        f"test('{name.replace('_', ' ')}', () => assert.strictEqual({41 if name == broken else 42}, 42));\n"
        for name in names
    )
    imports = "const test = require('node:test');\nconst assert = require('node:assert');\n"
    manifest = '{"name": "cart", "scripts": {"test": "node --test --test-reporter=tap cart.js"}}'
    return {"package.json": manifest, "cart.js": imports + body}, "npm test --no-update-notifier"


def git_project(names: list[str], broken: str) -> Project:
    git = "git -c user.name=Sample -c user.email=sample@example.com"
    steps = [
        f"git init -qb main && git add . && {git} commit -qm base && git checkout -qb side",
        f"sed -i 1s/a/side/ src/* && {git} commit -qam side && git checkout -q main",
        f"sed -i 5s/e/main/ src/* && sed -i 1s/a/main/ src/{broken}.txt && {git} commit -qam main",
        f"{git} merge side",
    ]
    return {f"src/{name}.txt": "a\nb\nc\nd\ne\n" for name in names}, " && ".join(steps)


PROJECTS: dict[str, Callable[[list[str], str], Project]] = {
    "pytest": pytest_project,
    "go": go_project,
    "gcc": gcc_project,
    "cargo": cargo_project,
    "npm": npm_project,
    "git": git_project,
}


def capture(tool: str, seed: int) -> str:
    """Return what `tool` prints, with the project's folder written as `/project`."""
    names = sorted("_".join(words) for words in product(VERBS.split(), NOUNS.split(), SUFFIXES))
    broken = random.Random(f"{tool} {seed}").choice(names[len(names) // 4 : -len(names) // 4])
    files, command = PROJECTS[tool](names, broken)
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            (Path(folder) / name).parent.mkdir(exist_ok=True)
            (Path(folder) / name).write_text(text)
        environment = os.environ | {"LC_ALL": "C", "RUST_BACKTRACE": "0", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        done = subprocess.run(
            command,
            shell=True,
            cwd=folder,
            env=environment,
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    return done.stdout.replace(folder, "/project").replace(str(Path(sys.executable).parent), "/usr/bin")


def main() -> None:
    SAMPLES.mkdir(exist_ok=True)
    for tool in sys.argv[1:] or PROJECTS:
        (SAMPLES / f"{tool}.txt.gz").write_bytes(gzip.compress(capture(tool, 0).encode(), mtime=0))


if __name__ == "__main__":
    main()
