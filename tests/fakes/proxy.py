"""A real mitmdump with the addon loaded, in a process of its own."""

import json
import os
import queue
import re
import shutil
import ssl
import subprocess
import sys
import threading
import time
from pathlib import Path

from mitmproxy.certs import CertStore

from tests.fakes import display
from tests.fakes.script import PATIENCE

ADDON = Path(__file__).parents[2] / "addon" / "pxcache.py"
# scripts/test keeps the SDKs in a layer above the environment that users get, and the proxy runs in that one.
MITMDUMP = Path(re.sub(r"(\.venv[-.\d]*)-test$", r"\1-run", sys.prefix), "bin", "mitmdump")
_ANNOUNCER = Path(__file__).with_name("announce_ready.py")
_CONTROL = Path(__file__).with_name("remote_control.py")
_ANSWER = "remote control: "
_READY = r"ready on port (\d+)"
_ADDON_READY = r"explains each request at http://127.0.0.1:(\d+)"


def create_mitmproxy_ca(folder):
    """Generating the key takes a while, so proxies copy this folder."""
    CertStore.create_store(folder, "mitmproxy", key_size=2048)
    return folder


class Proxy:
    """Runs for the length of a `with` block. Further keywords are mitmproxy options; a list sets one several times.

    `mode` is as for `--mode`: "regular", f"upstream:{other.url}" or f"reverse:{provider.url}".
    `script=None` gives a bare mitmdump. Proxies given the same `pxcache_dir` share a ledger.
    `control=True` lets `do` work. `launcher` is a command that runs mitmdump, and `config` the text of config.yaml.
    `alone=True` loads no script but the addon, as most users do.
    """

    def __init__(
        self,
        folder,
        *,
        ca_folder=None,
        trust=(),
        mode="regular",
        script=ADDON,
        env=None,
        control=False,
        alone=False,
        launcher=(),
        config="",
        **options,
    ):
        self._confdir = Path(folder, "mitmproxy")
        self._confdir.mkdir(parents=True)
        if ca_folder:
            shutil.copytree(ca_folder, self._confdir, dirs_exist_ok=True)
        (self._confdir / "config.yaml").write_text(config)
        self.ca_file = self._confdir / "mitmproxy-ca-cert.pem"
        self.mode = mode
        self.script = script
        self.env = env or {}
        self._control = control
        self._alone = alone
        self._launcher = launcher
        self._answers = queue.SimpleQueue()
        self.options = {"confdir": self._confdir}
        if script == ADDON:
            self.options |= {"pxcache_dir": Path(folder, "state"), "pxcache_hosts": "localhost"}
        if trust:
            bundle = self.options["ssl_verify_upstream_trusted_ca"] = self._confdir / "trusted.pem"
            bundle.write_bytes(b"".join(Path(certificate).read_bytes() for certificate in trust))
        self.options |= options
        self.port = 0
        self.process = None
        self._lines = []

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()
        self.show_events()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    @property
    def state_dir(self):
        return Path(self.options["pxcache_dir"])

    @property
    def ssl_context(self):
        """For a client that trusts this proxy alone."""
        return ssl.create_default_context(cafile=self.ca_file)

    @property
    def console(self):
        """All that it has printed, across restarts."""
        return "".join(self._lines)

    def start(self):
        """Returns once every addon is running. If it exits instead, raises ProxyExited with what it printed."""
        earlier = len(self.console)
        self.process = subprocess.Popen(
            self._command(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "PYTHONUNBUFFERED": "1", **self.env},
        )
        self._reader = threading.Thread(target=self._capture, args=(self.process.stdout,), daemon=True)
        self._reader.start()
        ready = _ADDON_READY if self._alone else _READY
        try:
            self.port = int(self._wait(lambda: re.search(ready, self.console[earlier:]), "readiness")[1])
        except BaseException:
            self.kill()
            raise
        return self

    def _command(self):
        command = [MITMDUMP, "--listen-host", "127.0.0.1", "--listen-port", str(self.port), "--mode", self.mode]
        command += ["-s", self.script] if self.script else []
        command += ["-s", _CONTROL] if self._control else []
        command += [] if self._alone else ["-s", _ANNOUNCER]
        for name, values in self.options.items():
            for value in values if isinstance(values, list) else [values]:
                command += ["--set", f"{name}={str(value).lower() if isinstance(value, bool) else value}"]
        return [*self._launcher, *command]

    def _capture(self, output):
        with output:
            for line in output:
                text, _, answer = line.partition(_ANSWER)  # another thread may be in the middle of a line
                self._lines.append(text)
                if answer:
                    self._answers.put(json.loads(answer))

    def do(self, action, *arguments):
        """Call that function of remote_control.py in the running proxy, and return its result."""
        print(json.dumps([action, *arguments], default=str), file=self.process.stdin, flush=True)
        self._wait(lambda: not self._answers.empty(), f"an answer to {action}")
        return self._answers.get()

    def set(self, **options):
        """Change options as mitmweb's editor does. Raises ValueError if they are refused."""
        if refusal := self.do("set_options", options):
            raise ValueError(refusal)
        self.options |= options

    def switch_mode(self, mode):
        self.mode = mode
        self.port = self.do("switch_mode", mode)

    def clear_console(self):
        self._lines.clear()

    def stop(self):
        self.process.terminate()
        try:
            self.process.wait(PATIENCE)
        finally:
            self.kill()

    def kill(self):
        """`kill -9`."""
        self.process.kill()
        self.process.wait()
        self._reader.join()
        self.process.stdin.close()

    def restart(self, **options):
        """`kill -9`, then start on the same port and state with these options changed."""
        self.kill()
        self.options |= options
        return self.start()

    def events(self, at_least=0):
        """Every line of events.jsonl, parsed, as soon as there are `at_least`.

        They are in the order of their requests, since those of different conversations may be logged in any.
        """
        self._wait(lambda: len(self._event_lines()) >= at_least, f"{at_least} events")
        return sorted(map(json.loads, self._event_lines()), key=lambda event: event["time"])

    def show_events(self):
        if display.current and "pxcache_dir" in self.options:
            display.current.show_log(self.state_dir / "events.jsonl")

    def all_events(self):
        """The events, once the proxy has accounted for all that it has seen end: for showing that there are no more."""
        self.do("catch_up")
        return self.events()

    def whole_console(self):
        """An event reaches the console after the log: this waits for that, where `console` may not have it yet."""
        self.do("catch_up")
        return self.console

    def _event_lines(self):
        log = self.state_dir / "events.jsonl"
        return log.read_bytes().split(b"\n")[:-1] if log.exists() else []

    def wait_for_console(self, pattern):
        return self._wait(lambda: re.search(pattern, self.console), f"{pattern!r} on the console")

    def _wait(self, probe, wanted):
        deadline = time.monotonic() + PATIENCE
        while True:
            exited = not self._reader.is_alive()  # before probing, so that its last words are seen
            if found := probe():
                return found
            if exited:
                raise ProxyExited(f"mitmdump exited with {self.process.wait()} before {wanted}:\n{self.console}")
            if time.monotonic() > deadline:
                raise TimeoutError(f"gave up waiting for {wanted}:\n{self.console}")
            time.sleep(0.005)


class ProxyExited(Exception):
    pass
