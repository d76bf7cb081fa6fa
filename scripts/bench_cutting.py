"""Measure the CPU time that the library takes to shorten a 5 MB log, for several kinds of log.

A case has two requests: the one that brings the log, and the next one, whose result is looked up in the history index.
Both are transformed and settled, so work that is put off until after the send counts too. With `--beside`, the same is
measured for another checkout, and the script exits with 1 unless both send the same bytes and this one takes at most
a fifth of the time.
"""

import argparse
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

LARGEST_SHARE = 0.2
WARM_UP_CHARS = 50_000  # of a first log, which loads what a running proxy has loaded already
REPLY = {"type": "message", "role": "assistant", "content": [], "usage": {"input_tokens": 5000, "output_tokens": 9}}
URL = "https://api.anthropic.com/v1/messages"  # only names the format; nothing is sent
ROOT = Path(__file__).parents[1]
WORDS = [
    "account",
    "adapter",
    "address",
    "batch",
    "buffer",
    "cache",
    "cart",
    "client",
    "config",
    "cursor",
    "driver",
    "engine",
    "event",
    "export",
    "filter",
    "graph",
    "handler",
    "index",
    "invoice",
    "layout",
    "ledger",
    "loader",
    "matrix",
    "order",
    "parser",
    "payment",
    "queue",
    "record",
    "refund",
    "report",
    "router",
    "schema",
    "server",
    "session",
    "socket",
    "stream",
    "table",
    "token",
    "upload",
    "user",
    "widget",
    "worker",
]


class Measurement(NamedTuple):
    seconds: float
    digest: str  # of the requests that were sent


def name(rng: random.Random, parts: int, separator: str = "_") -> str:
    return separator.join(rng.choices(WORDS, k=parts))


def pytest_line(rng: random.Random, number: int) -> str:
    test = f"tests/{name(rng, 1)}/test_{name(rng, 1)}.py::test_{name(rng, 3)}[{number}]"
    if rng.random() < 0.002:
        return f"{test} FAILED\n    assert {name(rng, 2)} == {number}\nE   AssertionError: {name(rng, 4, ' ')}"
    return f"{test} PASSED [{number // 700:3}%]"


def go_line(rng: random.Random, number: int) -> str:
    test = "Test" + name(rng, 3, " ").title().replace(" ", "")
    if rng.random() < 0.002:
        return f"=== RUN   {test}\n    {name(rng, 1)}_test.go:{number % 400}: got 4, want 5\n--- FAIL: {test} (0.01s)"
    return f"=== RUN   {test}\n--- PASS: {test} ({rng.random():.2f}s)"


def cmake_line(rng: random.Random, number: int) -> str:
    file = f"src/{name(rng, 1)}/{name(rng, 2)}.cpp"
    if rng.random() < 0.01:
        return f"{file}:{number % 900}:7: warning: unused variable '{name(rng, 2)}'\n   12 |   int x;\n      |       ^"
    return f"[{number // 700:3}%] \x1b[32mBuilding CXX object CMakeFiles/app.dir/{file}.o\x1b[0m"


def ci_line(rng: random.Random, number: int) -> str:
    stamp = f"2026-03-04T10:{number // 1200 % 60:02}:{number // 20 % 60:02}.{rng.randrange(10**7):07}Z"
    verdict = "FAILED" if rng.random() < 0.001 else "ok"
    return f"{stamp} test {name(rng, 2, '::')}::{name(rng, 3)} ... {verdict}"


def server_line(rng: random.Random, number: int) -> str:
    stamp = f"2026-03-04 10:{number // 1200 % 60:02}:{number // 20 % 60:02},{rng.randrange(1000):03}"
    if rng.random() < 0.002:
        return f"{stamp} ERROR {name(rng, 2, '.')}: {name(rng, 5, ' ')}"
    path = f"/api/{name(rng, 1)}/{rng.randrange(10**5)}"
    return f"{stamp} INFO request={rng.getrandbits(48):012x} GET {path} 200 in {rng.randrange(900)}ms"


def listing_line(rng: random.Random, number: int) -> str:
    return f"./{name(rng, rng.randint(1, 4), '/')}/{name(rng, 2)}.{rng.choice(['py', 'ts', 'md', 'json'])}"


LOGS: dict[str, tuple[str, Callable[[random.Random, int], str]]] = {
    "pytest": ("pytest -v", pytest_line),
    "go": ("go test -v ./...", go_line),
    "cmake": ("make", cmake_line),
    "ci": ("cargo test", ci_line),
    "server": ("docker logs api", server_line),
    "listing": ("find . -type f", listing_line),
}
CASES = [f"balanced:{kind}" for kind in ("pytest", "go", "cmake", "ci")] + [f"max:{kind}" for kind in LOGS]


def log_of(kind: str, size: int) -> str:
    rng = random.Random(kind)
    lines: list[str] = []
    while size > 0:
        lines.append(LOGS[kind][1](rng, len(lines)))
        size -= len(lines[-1]) + 1
    return "\n".join(lines)


def request(results: list[tuple[str, str]]) -> bytes:
    """Return the body of a request in which the agent has run these commands and got these outputs."""
    messages: list[object] = [{"role": "user", "content": "Find out why the build fails."}]
    for number, (command, output) in enumerate(results):
        ident = f"toolu_01{hashlib.sha256(str(number).encode()).hexdigest()[:22]}"
        call = {"type": "tool_use", "id": ident, "name": "Bash", "input": {"command": command}}
        result = {"type": "tool_result", "tool_use_id": ident, "content": output}
        messages.append({"role": "assistant", "content": [call]})
        messages.append({"role": "user", "content": [result]})
    tools = [{"name": "Bash", "description": "Runs a command.", "input_schema": {"type": "object"}}]
    return json.dumps(
        {"model": "claude-sonnet-4-5", "tools": tools, "messages": messages}, separators=(",", ":")
    ).encode()


def measure(case: str, size: int) -> Measurement:
    """Measure one case in this process.

    Results are not drawn, so that the time is that of cutting and does not depend on the PNG encoder.
    """
    from pxcache_core import MemoryLedger, transform  # of the checkout that PYTHONPATH names

    profile, kind = case.split(":")
    results = [(LOGS[kind][0], log_of(kind, size)), ("git status", log_of("listing", 2000))]
    bodies = [request(results[:1]), request(results)]
    ledger = MemoryLedger()
    digest = hashlib.sha256()
    start = time.process_time()
    for body in bodies:
        sent = transform(body, ledger, now=0, url=URL, profile=profile, image_results=False)
        sent.settle(REPLY)
        digest.update(sent.body)
    return Measurement(time.process_time() - start, digest.hexdigest())


def measure_in(checkout: Path, case: str, size: int) -> Measurement:
    """Measure one case in a new process, which imports the core from `checkout`."""
    command = [sys.executable, __file__, "--worker", "--size", str(size), case]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(checkout / "core")})
    return Measurement(*json.loads(printed))


def compare(case: str, other: Path, size: int, rounds: int) -> bool:
    """Print the best times of both checkouts, which take turns, and return whether the target is met."""
    ours = []
    theirs = []
    for _ in range(rounds):
        ours.append(measure_in(ROOT, case, size))
        theirs.append(measure_in(other, case, size))
    here = min(ours)
    there = min(theirs)
    share = here.seconds / there.seconds
    verdict = "the same bytes" if here.digest == there.digest else "OTHER BYTES"
    print(f"{case:<16}{here.seconds:6.2f} s beside {there.seconds:.2f} s: {share:.2f} of the time, {verdict}")
    return share <= LARGEST_SHARE and here.digest == there.digest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES, metavar="PROFILE:KIND")
    parser.add_argument("--size", type=int, default=5_000_000, help="characters in each log")
    parser.add_argument("--beside", type=Path, metavar="CHECKOUT", help="another checkout to compare with")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each case, of which the best counts")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        measure(options.cases[0], WARM_UP_CHARS)
        print(json.dumps(measure(options.cases[0], options.size)))
    elif options.beside is None:
        for case in options.cases:
            best = min(measure_in(ROOT, case, options.size) for _ in range(options.rounds))
            print(f"{case:<16}{best.seconds:6.2f} s")
    else:
        missed = [case for case in options.cases if not compare(case, options.beside, options.size, options.rounds)]
        if missed:
            sys.exit(f"missed the target: {', '.join(missed)}")


if __name__ == "__main__":
    main()
