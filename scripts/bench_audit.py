"""Measure `pxcache audit` on generated Claude Code logs; exit with 1 if it misses an aim."""

import json
import math
import os
import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from uuid import UUID

import click

MOST_SECONDS = 10
MOST_MEGABYTES = 300
MOST_WHAT_IF_MS = 10  # of CPU time for a request, under all profiles together
LEAST_SPEEDUP = 2  # over the program that --against names
REQUESTS_IN_A_CONVERSATION = 200
HEAD = 20_000  # tokens, as are the next two
GROWTH = 900
OUTPUT = 150


def turn(number: int, text: str) -> Iterator[dict[str, Any]]:
    """Yield one request's entries: a reply in two parts, and a result that is held twice, as Claude Code does."""
    step = number % REQUESTS_IN_A_CONVERSATION
    call = f"toolu_{number:024}"
    read = HEAD + step * GROWTH if step % 50 else 0
    written = HEAD + (step + 1) * GROWTH - read
    usage = {
        "input_tokens": 3,
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": read,
        "cache_creation": {"ephemeral_5m_input_tokens": written, "ephemeral_1h_input_tokens": 0},
        "output_tokens": OUTPUT,
        "service_tier": "standard",
    }
    reply = {"id": f"msg_{number:024}", "role": "assistant", "model": "claude-opus-5-5", "usage": usage}
    thinking = {"type": "thinking", "thinking": "", "signature": f"{number:0600}"}
    for block in thinking, {"type": "tool_use", "id": call, "name": "Read", "input": {"file_path": f"{number}.py"}}:
        yield {"type": "assistant", "requestId": f"req_{number:024}", "message": reply | {"content": [block]}}
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call, "content": text}]}
    yield {"type": "user", "message": result, "toolUseResult": {"file": {"content": text}}}


def lines(number: int, text: str) -> str:
    conversation, step = divmod(number, REQUESTS_IN_A_CONVERSATION)
    shared = {
        "sessionId": str(UUID(int=conversation)),
        "cwd": f"/home/user/project-{conversation % 20}",
        "version": "2.1.358",
        "timestamp": f"{datetime.fromtimestamp(1_790_000_000 + 20 * number, UTC):%Y-%m-%dT%H:%M:%S}.000Z",
    }
    return "".join(
        json.dumps({"uuid": str(UUID(int=at)), "parentUuid": str(UUID(int=at - 1)) if step or part else None} | entry)
        + "\n"
        for part, entry in enumerate(entry | shared for entry in turn(number, text))
        for at in [3 * number + part]
    )


def write_logs(folder: Path, size: int, files: int, result_lines: int) -> int:
    """Write logs of this many bytes in all, and return the number of their requests."""
    text = "".join(f'{line}\t    total += price_of(basket["item"], {line})\n' for line in range(result_lines))
    requests = 0
    for file in range(files):
        with (folder / f"{file}.jsonl").open("w") as log:
            written = 0
            while written < size / files:
                written += log.write(lines(requests, text.replace("basket", f"b{requests:05}")))
                requests += 1
    return requests


def resident_bytes(pid: int) -> int:
    """Return the memory that a process and its descendants hold now, or 0 if it has ended."""
    with suppress(OSError):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = [
            child for task in Path(f"/proc/{pid}/task").glob("*/children") for child in task.read_text().split()
        ]
        return pages * resource.getpagesize() + sum(resident_bytes(int(child)) for child in children)
    return 0


def time_other(command: str, home: str) -> float:
    """Run another program on the logs in this home folder, and print and return the seconds that it takes."""
    environ = {"HOME": home, "PATH": os.environ["PATH"]}
    before = os.times()
    subprocess.run(shlex.split(command), env=environ, stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    seconds = after.elapsed - before.elapsed
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"{seconds:.1f} s ({cpu:.1f} s of CPU) for {command}")
    return seconds


@click.command()
@click.option("--megabytes", default=1000, show_default=True, help="The size of all logs.")
@click.option("--files", default=500, show_default=True, help="Their number. One core reads each.")
@click.option("--result-lines", default=55, show_default=True, help="The length of each tool result.")
@click.option("--against", metavar="COMMAND", help="Also time this on the same logs, such as `ccusage --offline`.")
@click.option("--what-if", is_flag=True, help="Simulate every request too. Try it with --megabytes 40 --files 25.")
def main(megabytes: int, files: int, result_lines: int, against: str | None, what_if: bool) -> None:
    """Time the recorded part of `pxcache audit`, and watch the memory of all its processes. Needs Linux."""
    with tempfile.TemporaryDirectory(prefix="pxcache-bench-") as home, tempfile.TemporaryFile() as output:
        folder = Path(home, ".claude", "projects", "bench")
        folder.mkdir(parents=True)
        requests = write_logs(folder, megabytes * 10**6, files, result_lines)
        simulated = requests if what_if else 0
        command = [sys.executable, "-m", "pxcache_addon.cli", "audit", "--sample", str(simulated), "--json"]
        environ = {"HOME": home, "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        start = time.perf_counter()
        peak = 0
        with subprocess.Popen(command, env=environ, stdout=output) as audit:
            while audit.poll() is None:
                peak = max(peak, resident_bytes(audit.pid))
                time.sleep(0.05)
        seconds = time.perf_counter() - start
        used = resource.getrusage(resource.RUSAGE_CHILDREN)
        output.seek(0)
        recorded = json.load(output)["recorded"]
        other_seconds = time_other(against, home) if against else math.inf
    if (recorded["requests"], recorded["output"]) != (requests, requests * OUTPUT):
        raise click.ClickException(f"{requests:,} requests were written, but the audit found {recorded}")
    print(f"{megabytes:,} MB in {files:,} files, {requests:,} requests")
    print(f"{peak / 1e6:.0f} MB in all processes, aim {MOST_MEGABYTES} MB")
    cpu = used.ru_utime + used.ru_stime
    if what_if:
        print(f"{seconds:.1f} s, and {1000 * cpu / requests:.1f} ms of CPU a request, aim {MOST_WHAT_IF_MS} ms")
        sys.exit(1000 * cpu / requests > MOST_WHAT_IF_MS)
    print(f"{seconds:.1f} s ({cpu:.1f} s of CPU), aim {MOST_SECONDS} s")
    sys.exit(seconds > MOST_SECONDS or peak > MOST_MEGABYTES * 1e6 or seconds * LEAST_SPEEDUP > other_seconds)


if __name__ == "__main__":
    main()
