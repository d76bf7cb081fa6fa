"""One agent with one profile. Runs in the trial's folder, inside the namespace, and prints its Verdict as JSON."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from pxcache_addon.events import read_events
from tests.fakes.authority import Authority
from tests.fakes.provider import FakeProvider
from tests.fakes.tunnel import Tunnel

from . import play
from .agents import AGENTS, Agent
from .verdict import Verdict, judge

_PATIENCE_S = 300


def _enter_namespace() -> None:
    if (interfaces := [name for _, name in socket.if_nameindex()]) != ["lo"]:
        sys.exit(f"an agent runs only where loopback is the sole network interface, and here there are {interfaces}")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def _converse(agent: Agent, profile: str, program: Path, environ: dict[str, str], folder: Path) -> list[str]:
    """Gives the faults."""
    settings = [*agent.settings, f"scripts={Path(__file__).with_name('recorder.py')}"]
    pxcache = [Path(sys.executable).with_name("pxcache"), "run", "--profile", profile]
    for number, prompt in enumerate(play.PROMPTS):
        command = [*pxcache, *(f"--set={each}" for each in settings), "--", program]
        with (folder / "screen.txt").open("a") as screen:
            status = subprocess.run(
                [*map(str, command), *agent.arguments(prompt, resume=number > 0)],
                cwd=folder / "project",
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=screen,
                stderr=screen,
                timeout=_PATIENCE_S,
            ).returncode
        if status:
            return [f"prompt {number + 1} ended with status {status}: {(folder / 'screen.txt').read_text()[-400:]}"]
    return []


def _run(agent: Agent, profile: str, modules: Path, folder: Path, path: str) -> Verdict:
    project = folder / "project"
    play.create_project(project)
    subprocess.run(["git", "init", "--quiet", project], check=True)
    for name in ("home", "tmp"):
        (folder / name).mkdir()
    model, authority = play.Model(agent, project), Authority(folder, [agent.host])
    # The provider is reached as from behind a company's proxy, which gives it the real one's name.
    with FakeProvider(model, tls=authority) as provider, Tunnel({agent.host: provider.port}) as tunnel:
        environ = {
            "PATH": path,
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "PXCACHE_DIR": str(folder / "state"),
            "HTTPS_PROXY": tunnel.url,
            "SSL_CERT_FILE": str(authority.ca_file),
            agent.key_variable: "sk-made-up",
        }
        faults = _converse(agent, profile, modules / agent.program, environ, folder)
    with (folder / "sent.jsonl").open("w") as log:
        log.writelines(json.dumps({"path": each.path, "body": each.body}) + "\n" for each in provider.requests)
    faults += [f"the {thread} thread left {len(lines)} turns untaken" for thread, lines in model.lines.items() if lines]
    if play.NEW_LINE not in play.edited_file(project).read_text():
        faults.append("the edit was not made")
    if not (folder / "client.jsonl").exists():
        return Verdict(faults=[*faults, "no request came through"])
    notes = map(json.loads, (folder / "client.jsonl").read_text().splitlines())
    originals = {note["left"]: note["came"].encode() for note in notes}
    verdict = judge(agent, provider.requests, originals, model.threads, list(read_events(folder / "state")))
    verdict.faults[:0] = faults
    return verdict


if __name__ == "__main__":
    _enter_namespace()
    name, profile, modules = sys.argv[1:]
    print(json.dumps(asdict(_run(AGENTS[name], profile, Path(modules), Path.cwd(), os.environ["PATH"]))))
