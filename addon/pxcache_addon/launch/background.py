"""Runs the proxy in a process of its own, which cannot outlive this one.

The two exchange lines of JSON over the proxy's standard input and output. This process sends the plan, and later the
id of a process that the proxy should end if this one dies, or 0 for none. The proxy sends one line when it listens,
and one with its `RunSummary` once its input has closed.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pxcache_addon.launch.plan import Plan
from pxcache_addon.storage.folder import STORE_VARIABLE

_STOP_WAIT_S = 15
_LAST_OUTPUT_BYTES = 2000
_LAST_OUTPUT_LINES = 3


class ProxyFailed(Exception):
    """The proxy failed; the message is the end of its output."""


@dataclass(frozen=True)
class RunSummary:
    """What the user is told of one proxy's requests when it stops."""

    headline: str
    remarks: list[str]
    passed: bool = True  # False if they broke a limit


class BackgroundProxy:
    """Runs the proxy during a `with` block. Raises ProxyFailed if it cannot start."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.port = 0
        self.own_hosts: list[str] = []
        self.mode = ""  # the name of mitmproxy's mode on that port
        self.notice = ""  # what the user must be told, since the proxy's console is hidden

    def __enter__(self) -> Self:
        self._console = tempfile.TemporaryFile()
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", f"{__package__}.mitm"],  # -P: the user's folder may hold a json.py
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._console,
            env={name: value for name, value in os.environ.items() if name != STORE_VARIABLE},  # the plan names it
            # Out of the terminal's reach, since Ctrl-C is meant for the program that is using it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        try:
            self._send([self._plan.port, self._plan.defaults, self._plan.settings])
            assert self._process.stdout
            self.port, self.own_hosts, self.mode, self.notice = self._decode(self._process.stdout.readline())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._console, suppress(BrokenPipeError), self._process:
            self._process.kill()

    def end_with_this_process(self, process_id: int) -> None:
        """Have the proxy end that process if this one is killed, since it would lose its network."""
        self._send(process_id)

    def finish(self) -> RunSummary:
        """Stop the proxy and return its summary. Raises ProxyFailed if it had died."""
        self._send(0)
        try:
            line, _ = self._process.communicate(timeout=_STOP_WAIT_S)
        except subprocess.TimeoutExpired:
            raise ProxyFailed("it did not shut down in time") from None
        return RunSummary(**self._decode(line))

    def _send(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # its silence will say that it has died
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def _decode(self, line: bytes) -> Any:
        """Return a message from the proxy. An unfinished line means that it has died, and raises ProxyFailed."""
        if line.endswith(b"\n"):
            return json.loads(line)
        if self._process.wait() <= 0:
            raise ProxyFailed("it was killed")
        size = self._console.seek(0, os.SEEK_END)
        self._console.seek(max(size - _LAST_OUTPUT_BYTES, 0))
        raise ProxyFailed(_last_lines(self._console.read().decode(errors="replace")))


def _last_lines(console: str) -> str:
    """Return the proxy's last lines, without timestamps or mitmproxy's closing line."""
    messages = []
    for line in map(str.strip, console.splitlines()):
        if line and "logged during startup" not in line:
            message = line.partition("] ")[2] if line.startswith("[") else line
            messages.append(message.removeprefix("pxcache: "))
    return " ".join(messages[-_LAST_OUTPUT_LINES:])
