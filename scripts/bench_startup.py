"""Time the start-up of every command: its help, and a run on tiny input where that needs no network.

    python scripts/bench_startup.py [--runs N] [--against CHECKOUT] [COMMAND...]

Times are the least CPU time of the runs. With --against, another checkout's runs take turns with this one's.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from pxcache_addon.cli import COMMANDS

ROOT = Path(__file__).resolve().parents[1]

_SMALL_RUNS = {
    "report": [],
    "inspect": [],
    "diff": ["request.json", "request.json"],
    "statusline": [],
    "purge": ["--yes"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commands", nargs="*", default=list(COMMANDS), metavar="COMMAND")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    given = parser.parse_args()
    checkouts = [ROOT]
    if given.against:
        checkouts.append(given.against.resolve())
    command_lines = [["--help"]]
    for name in given.commands:
        command_lines.append([name, "--help"])
        if name in _SMALL_RUNS:
            command_lines.append([name, *_SMALL_RUNS[name]])
    print(" " * 32 + "".join(f"{checkout.name:>15}" for checkout in checkouts))
    with tempfile.TemporaryDirectory() as temporary:
        folders = [_prepare(Path(temporary, str(number)), checkout) for number, checkout in enumerate(checkouts)]
        for arguments in command_lines:
            rounds = [
                [_cpu_seconds(checkout, folder, arguments) for checkout, folder in zip(checkouts, folders, strict=True)]
                for _ in range(given.runs)
            ]
            cells = [f"{min(times) * 1e3:12.0f} ms" for times in zip(*rounds, strict=True)]
            print(f"{' '.join(arguments):32}{''.join(cells)}", flush=True)


def _prepare(folder: Path, checkout: Path) -> Path:
    """Fill a working folder with a request, and with a state folder that has a small ledger and history."""
    state = folder / "state"
    state.mkdir(parents=True)
    (folder / "request.json").write_text('{"model": "m", "messages": [{"role": "user", "content": "Hello"}]}')
    shutil.copy(ROOT / "tests" / "samples" / "events-v1.jsonl", state / "events.jsonl")
    make_ledger = "from pxcache_addon.storage.state import State; State().ledger.put(b'scope', {})"
    subprocess.run([sys.executable, "-c", make_ledger], env=_environment(checkout, folder), cwd=folder, check=True)
    _cpu_seconds(checkout, folder, ["report"])
    return folder


def _environment(checkout: Path, folder: Path) -> dict[str, str]:
    """Return the variables for a run. Bytecode is kept, as it is in an installation, but outside the checkout."""
    return {
        "PYTHONPYCACHEPREFIX": str(folder.parent / "bytecode"),
        **os.environ,
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPATH": os.pathsep.join([str(checkout / "core"), str(checkout / "addon")]),
        "PXCACHE_DIR": str(folder / "state"),
        "PXCACHE_STORE": "",
    }


def _cpu_seconds(checkout: Path, folder: Path, arguments: list[str]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "pxcache_addon", *arguments]
    subprocess.run(command, env=_environment(checkout, folder), cwd=folder, input=b"", capture_output=True, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


if __name__ == "__main__":
    main()
