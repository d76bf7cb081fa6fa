"""Check pxcache's predicted breaks against the cached tokens that a real llama.cpp server reports.

Each case sends two requests through mitmdump. The server's own tokenizer then counts the second one up to the break
that the event names, and that count must be what the server read from its cache. Exits with 1 if any case disagrees.
"""

import argparse
import http.client
import json
import random
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pxcache_addon.storage.event_log import read_events
from pxcache_core.diagnostics.causes import Cause
from pxcache_core.diagnostics.event import Event

T = TypeVar("T")
Texts = list[str]  # the system prompt, then the user's and the assistant's messages in turn

ADDON = Path(__file__).parents[1] / "addon" / "pxcache.py"
LOOPBACK = "127.0.0.1"
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "anthropic": "/v1/messages"}
TOLERANCE = 3  # tokens: a break may fall inside one, and the server may keep a token of its own reply
PATIENCE_S = 180
WORDS = ("river", "stone", "lamp", "window", "garden", "paper", "cloud", "engine", "letter", "bridge", "market", "song")


class Case(NamedTuple):
    name: str
    change: Callable[[Texts], Texts]
    cause: Cause | None
    profile: str = "observe"


def prose(seed: str, words: int) -> str:
    return " ".join(random.Random(seed).choices(WORDS, k=words))


def edited(at: int, edit: Callable[[str], str]) -> Callable[[Texts], Texts]:
    return lambda texts: [edit(text) if index == at else text for index, text in enumerate(texts)]


NEW_CLOCK = edited(0, lambda text: text.replace("10:00", "10:05"))
CASES = [
    Case("growth at the end", lambda texts: texts, None),
    Case("clock in the system prompt", NEW_CLOCK, Cause.CLOCK),
    Case("rule put first", edited(0, lambda text: f"Plan only. {text}"), Cause.SYSTEM),
    Case("message edited", edited(3, lambda text: f"{text[:200]} EDIT {text[200:]}"), Cause.HISTORY_EDITED),
    Case("turn put in", lambda texts: [*texts[:2], "Noted.", "Mind the tests.", *texts[2:]], Cause.HISTORY_INSERTED),
    Case("clock, repaired", NEW_CLOCK, None, "lossless"),
]


def messages(texts: Texts) -> list[dict[str, Any]]:
    roles = ["system", *["user", "assistant"] * len(texts)]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


def request(wire_format: str, texts: Texts) -> dict[str, Any]:
    system, *turns = messages(texts)
    if wire_format == "chat":
        return {"model": "local", "max_tokens": 1, "messages": [system, *turns]}
    if wire_format == "anthropic":
        return {"model": "local", "max_tokens": 1, "system": texts[0], "messages": turns}
    kinds = {"user": "input_text", "assistant": "output_text"}
    items = [
        turn | {"type": "message", "content": [{"type": kinds[turn["role"]], "text": turn["content"]}]}
        for turn in turns
    ]
    return {"model": "local", "max_output_tokens": 1, "instructions": texts[0], "input": items}


def call(port: int, path: str, body: dict[str, Any] | None = None) -> Any:
    method = "POST" if body else "GET"
    payload = json.dumps(body) if body else None
    with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=PATIENCE_S)) as connection:
        connection.request(method, path, payload, {"content-type": "application/json"})
        response = connection.getresponse()
        data = response.read()
    if response.status != 200:
        raise ConnectionError(f"{path} answered {response.status}: {data[:300]!r}")
    return json.loads(data)


def wait_for(probe: Callable[[], T | None], what: str) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while time.monotonic() < deadline:
        with suppress(ConnectionError):
            if found := probe():
                return found
        time.sleep(0.05)
    raise SystemExit(f"gave up waiting for {what}")


@contextmanager
def serving(command: Sequence[object]) -> Iterator[int]:
    """Run `command`, whose last argument takes a port, until the block ends."""
    with socket.create_server((LOOPBACK, 0)) as free:
        port = free.getsockname()[1]
    with tempfile.TemporaryFile() as log:
        try:
            process = subprocess.Popen([*map(str, command), str(port)], stdout=log, stderr=log)
        except OSError as error:
            raise SystemExit(f"{command[0]} cannot be run: {error.strerror}") from None

        def is_healthy() -> Any:
            if process.poll() is not None:
                log.seek(0)
                raise SystemExit(f"{command[0]} exited:\n{log.read().decode(errors='replace')[-2000:]}")
            return call(port, "/health")

        try:
            wait_for(is_healthy, str(command[0]))
            yield port
        finally:
            process.terminate()
            process.wait()


def exchange(proxy: int, folder: Path, wire_format: str, texts: Texts) -> Event:
    logged = len(list(read_events(folder)))
    call(proxy, PATHS[wire_format], request(wire_format, texts))
    return wait_for(lambda: list(read_events(folder))[logged:], "an event")[0]


def tokens_before_break(server: int, event: Event, texts: Texts) -> int:
    found = event.divergence
    assert found is not None
    prompt = call(server, "/apply-template", {"messages": messages(texts)})["prompt"]
    ahead = prompt[: prompt.index(texts[found.layer]) + (found.offset or 0)]
    return len(call(server, "/tokenize", {"content": ahead, "add_special": True})["tokens"])


def check(case: Case, wire_format: str, server: int, proxy: int, folder: Path) -> bool:
    system = f"{prose('rules', 120)}\nThe time is 10:00.\n{prose('more rules', 60)}"
    first = [system, *(prose(f"{case.name} {wire_format} {at}", 20 if at % 2 else 110) for at in range(5))]
    second = [*case.change(first), "Very well.", "Go on."]
    earlier, event = (exchange(proxy, folder, wire_format, texts) for texts in (first, second))
    breaks = event.divergence is not None and "repair" not in event.steps
    predicted = tokens_before_break(server, event, second) if breaks else earlier.usage.input
    cause = event.miss.cause if event.miss else None
    read = event.usage.read
    agrees = predicted is not None and read is not None and abs(predicted - read) <= TOLERANCE and cause is case.cause
    figures = f"{event.usage.input!s:>6} {predicted!s:>9} {read!s:>6}"
    print(
        f"{wire_format:10} {case.name:27} {figures}  {cause or 'no miss'}{'' if agrees else '  DISAGREES'}", flush=True
    )
    return agrees


def arguments(description: str, model: str) -> argparse.Namespace:
    """Return the command line's arguments. `model` says what kind of model is needed."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("server", help="the llama-server program")
    parser.add_argument("model", type=Path, help=model)
    parser.add_argument("--mitmdump", default=Path(sys.executable).with_name("mitmdump"), help="default: beside python")
    return parser.parse_args()


def main() -> int:
    args = arguments(__doc__, "a GGUF chat model whose cache can be cut anywhere: no sliding window")
    # One slot and no saved prompts, so that the cache holds the previous request and nothing else.
    one_cache = ["--parallel", 1, "--cache-ram", 0, "--ctx-size", 2048]
    results = []
    print(f"{'format':10} {'case':27} {'input':>6} {'predicted':>9} {'cached':>6}  cause")
    with serving([args.server, "--model", args.model, *one_cache, "--host", LOOPBACK, "--port"]) as server:
        for profile in dict.fromkeys(case.profile for case in CASES):
            with tempfile.TemporaryDirectory() as folder:
                options = (f"confdir={folder}", f"pxcache_dir={folder}", f"pxcache_profile={profile}")
                command = [args.mitmdump, "-s", ADDON, "--mode", f"reverse:http://{LOOPBACK}:{server}"]
                command += [*(f"--set={option}" for option in options), "--listen-host", LOOPBACK, "--listen-port"]
                with serving(command) as proxy:
                    cases = [case for case in CASES if case.profile == profile]
                    results += [check(case, name, server, proxy, Path(folder)) for name in PATHS for case in cases]
    print(f"{sum(results)} of {len(results)} agree, to within {TOLERANCE} tokens")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
