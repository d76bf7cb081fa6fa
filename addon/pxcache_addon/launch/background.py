"""The proxy in a process of its own, which cannot outlive this one.

They talk in lines over its standard input and output. In go the plan, then the id of a process to end if this one
dies, or 0 for none. Out come one line when it listens, and one with its Outcome once its input has closed.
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
_LAST_WORDS_BYTES = 2000
_LAST_WORDS_LINES = 3


class ProxyFailed(Exception):
    """The proxy failed; the message is the end of its output."""


@dataclass(frozen=True)
class Outcome:
    """Summarises this proxy's requests, ignoring others in the same log."""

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
            [sys.executable, "-P", "-u", "-m", f"{__package__}.worker"],  # -P: the user's folder may hold a json.py
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._console,
            env={name: value for name, value in os.environ.items() if name != STORE_VARIABLE},  # the plan names it
            # Out of the terminal's reach, since Ctrl-C is meant for the program that is using it.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        try:
            self._tell([self._plan.port, self._plan.defaults, self._plan.settings])
            assert self._process.stdout
            self.port, self.own_hosts, self.mode, self.notice = self._understand(self._process.stdout.readline())
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        with self._console, suppress(BrokenPipeError), self._process:
            self._process.kill()

    def guard(self, process_id: int) -> None:
        """Have the proxy end that process if this one is killed, since it would lose its network."""
        self._tell(process_id)

    def finish(self) -> Outcome:
        """Stop the proxy and return its summary. Raises ProxyFailed if it had died."""
        self._tell(0)
        try:
            line, _ = self._process.communicate(timeout=_STOP_WAIT_S)
        except subprocess.TimeoutExpired:
            raise ProxyFailed("it did not shut down in time") from None
        return Outcome(**self._understand(line))

    def _tell(self, message: object) -> None:
        assert self._process.stdin
        with suppress(OSError):  # its silence will say that it has died
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def _understand(self, line: bytes) -> Any:
        if line.endswith(b"\n"):
            return json.loads(line)
        status = self._process.wait()
        self._console.seek(max(self._console.seek(0, 2) - _LAST_WORDS_BYTES, 0))
        raise ProxyFailed(_cause(self._console.read().decode(errors="replace")) if status > 0 else "it was killed")


def _cause(console: str) -> str:
    """Return the proxy's last lines, without timestamps or mitmproxy's closing line."""
    lines = [line.strip() for line in console.splitlines() if "logged during startup" not in line]
    said = [line.partition("] ")[2] if line.startswith("[") else line for line in lines if line]
    return " ".join(line.removeprefix("pxcache: ") for line in said[-_LAST_WORDS_LINES:])
