"""One agent with one profile. Runs in the trial's folder, inside the namespace, and prints its Verdict as JSON."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from subprocess import PIPE

from pxcache_addon.storage.event_log import read_events
from tests.fakes.authority import Authority
from tests.fakes.provider import FakeProvider
from tests.fakes.proxy import Proxy
from tests.fakes.tunnel import Tunnel

from . import chat, play, resends, threads
from .agents import AGENTS, Agent, ClaudeSession, Client
from .installing import program_of
from .isolation import enter_namespace
from .verdict import Verdict, judge, recall_faults

_PATIENCE_S = 300
_RECORDER = Path(__file__).with_name("recorder.py")

_Launch = tuple[list[str], dict[str, str]]  # the words ahead of the agent's command, and its variables


@contextmanager
def _wrapped(agent: Client, profile: str, environ: dict[str, str], folder: Path) -> Iterator[_Launch]:
    """Have `pxcache run` start the agent."""
    settings = [f"--set={each}" for each in (*agent.settings, f"scripts={_RECORDER}")]
    yield [str(Path(sys.executable).with_name("pxcache")), "run", "--profile", profile, *settings, "--"], environ


@contextmanager
def _behind_mitmdump(agent: Client, profile: str, environ: dict[str, str], folder: Path) -> Iterator[_Launch]:
    """Run `mitmdump -s addon/pxcache.py`, and point the agent at it through its variables."""
    with _mitmdump(agent, profile, environ, folder) as (_, variables):
        yield [], variables


@contextmanager
def _mitmdump(
    agent: Client, profile: str, environ: dict[str, str], folder: Path
) -> Iterator[tuple[Proxy, dict[str, str]]]:
    options = dict(setting.split("=", 1) for setting in agent.settings)
    with Proxy(
        folder / f"proxy-{len(list(folder.glob('proxy-*')))}",
        mode=f"upstream:{environ['HTTPS_PROXY']}",
        trust=[environ["SSL_CERT_FILE"]],
        env={"PXCACHE_DIR": environ["PXCACHE_DIR"]},
        launcher=["sh", "-c", f'exec "$0" -s {shlex.quote(str(_RECORDER))} "$@"'],  # the recorder must come first
        pxcache_dir=environ["PXCACHE_DIR"],
        pxcache_profile=profile,
        **options,
    ) as proxy:
        trust = dict.fromkeys(("NODE_EXTRA_CA_CERTS", "SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"), str(proxy.ca_file))
        yield proxy, environ | trust | {"HTTPS_PROXY": proxy.url, "CLINE_SESSION_BACKEND_MODE": "local"}


def _converse(
    agent: Client, prompts: Sequence[str], profile: str, way: str, program: Path, environ: dict[str, str], folder: Path
) -> list[str]:
    """Have the agent answer each prompt, through a proxy that starts anew for each, and return the faults."""
    launch = _behind_mitmdump if way == "mitmdump" else _wrapped
    for number, prompt in enumerate(prompts):
        with (
            launch(agent, profile, environ, folder) as (wrapper, variables),
            (folder / "screen.txt").open("a") as screen,
        ):
            status = subprocess.run(
                [*wrapper, str(program), *agent.arguments(prompt, resume=number > 0)],
                cwd=folder / "project",
                env=variables,
                input=agent.typed(prompt).encode(),
                stdout=screen,
                stderr=screen,
                timeout=_PATIENCE_S,
            ).returncode
        if status:
            return [f"prompt {number + 1} ended with status {status}: {(folder / 'screen.txt').read_text()[-400:]}"]
    return []


def _converse_in_thread(
    agent: Client, provider: FakeProvider, profile: str, program: Path, environ: dict[str, str], folder: Path
) -> list[str]:
    """Have one process answer all prompts, behind a mitmdump that can be restarted under it, and return the faults."""
    threads.shorten_lifetime(agent, folder / "state")
    command = ["timeout", str(_PATIENCE_S), str(program), *agent.arguments("", resume=False)]
    with (
        _mitmdump(agent, profile, environ, folder) as (proxy, variables),
        subprocess.Popen(command, cwd=folder / "project", env=variables, stdin=PIPE, stdout=PIPE, text=True) as session,
    ):
        faults = list(threads.converse(session, proxy, provider))
        session.communicate()
    return faults


def _model_for(agent: Client, project: Path) -> play.Model | chat.Model | threads.Model:
    if isinstance(agent, ClaudeSession):
        return threads.Model(agent, project)
    return play.Model(agent, project) if isinstance(agent, Agent) else chat.Model()


def _furnish(agent: Client, home: Path, profile: str) -> None:
    """Put into the home folder what the agent is to find there."""
    if agent.follows:
        shutil.copytree(home.parents[1] / f"{agent.follows}-{profile}" / "home", home, dirs_exist_ok=True)
    for name, content in agent.files.items():
        (home / name).parent.mkdir(parents=True, exist_ok=True)
        (home / name).write_text(json.dumps(content))


def _export(agent: Client, program: Path, environ: dict[str, str], folder: Path) -> None:
    """Have the agent write each of its conversations to a file."""
    for arguments in agent.exports(folder / "home"):
        with (folder / f"{arguments[-1]}.export.json").open("w") as file:
            command = [str(program), *arguments]
            subprocess.run(command, cwd=folder / "project", env=environ, stdout=file, timeout=_PATIENCE_S, check=True)


def _note_bill(agent: Client, provider: FakeProvider, threads: Container[int], folder: Path) -> None:
    """Write down the provider's sums for the requests that the agent logs."""
    billed = [
        each.usage for each in provider.requests if each.usage and (agent.logs_every_request or id(each) in threads)
    ]
    totals = {name: sum(getattr(usage, name) for usage in billed) for name in ("fresh", "read", "written")}
    (folder / "billed.json").write_text(json.dumps({"requests": len(billed)} | totals))


def _run(agent: Client, profile: str, way: str, program: Path, folder: Path, path: str) -> Verdict:
    project = folder / "project"
    play.create_project(project, agent.jobs)
    subprocess.run(["git", "init", "--quiet", project], check=True)
    for name in ("home", "tmp"):
        (folder / name).mkdir()
    _furnish(agent, folder / "home", profile)
    model = _model_for(agent, project)
    authority = Authority(folder, [agent.host])
    # The provider is reached as from behind a company's proxy, which gives it the real one's name.
    with FakeProvider(model, tls=authority) as provider, Tunnel({agent.host: provider.port}) as tunnel:
        environ = {
            "PATH": path,
            "HOME": str(folder / "home"),
            "TMPDIR": str(folder / "tmp"),
            "PXCACHE_DIR": str(folder / "state"),
            "HTTPS_PROXY": tunnel.url,
            "SSL_CERT_FILE": str(authority.ca_file),
            "AWS_EC2_METADATA_DISABLED": "true",
            agent.key_variable: "sk-made-up",
            **dict(agent.variables),
        }
        if isinstance(model, threads.Model):
            faults = _converse_in_thread(agent, provider, profile, program, environ, folder)
        else:
            faults = _converse(agent, model.prompts, profile, way, program, environ, folder)
        _export(agent, program, environ, folder)
    with (folder / "sent.jsonl").open("w") as log:
        log.writelines(json.dumps({"path": each.path, "body": each.body}) + "\n" for each in provider.requests)
    _note_bill(agent, provider, model.threads, folder)
    faults += [f"the {thread} thread left {len(lines)} turns untaken" for thread, lines in model.lines.items() if lines]
    if play.NEW_LINE not in play.edited_file(project).read_text():
        faults.append("the edit was not made")
    if not (folder / "client.jsonl").exists():
        return Verdict(faults=[*faults, "no request came through"])
    notes = list(map(json.loads, (folder / "client.jsonl").read_text().splitlines()))
    originals = {note["left"]: note["came"].encode() for note in notes}
    events = list(read_events(folder / "state"))
    verdict = judge(agent, provider.requests, originals, model.threads, events)
    if isinstance(model, threads.Model):
        faults += threads.faults(notes)
    if not isinstance(model, chat.Model):
        faults += model.faults + recall_faults(model.recalled, notes)
        verdict.recalls = len(model.recalled)
    if agent.uses_websocket:
        allowed = profile in ("balanced", "max") and "pxcache_websocket_resend=false" not in agent.settings
        faults += resends.faults(notes, provider.requests, allowed=allowed, due=allowed and agent.jobs > 0)
    verdict.faults[:0] = faults
    return verdict


if __name__ == "__main__":
    enter_namespace()
    name, profile, way, scratch = sys.argv[1:]
    program = program_of(AGENTS[name], Path(scratch))
    print(json.dumps(asdict(_run(AGENTS[name], profile, way, program, Path.cwd(), os.environ["PATH"]))))
