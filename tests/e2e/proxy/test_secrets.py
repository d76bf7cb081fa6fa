"""No credential is kept or shown anywhere, and prompt text only inside the ledger."""

import json
import stat
from dataclasses import replace

import httpx2
import pytest

from tests.fakes.conversation import FORMATS, Conversation, render
from tests.fakes.renewing import cheap_to_renew
from tests.fakes.rereading import reread
from tests.fakes.script import Call, Die, ErrorEvent, Reply, Status
from tests.fakes.work import log, run

SECRET = "s3cr3tkey"
MARK = "zqxmarked"
HEADERS = {name: f"{SECRET}-{name}" for name in ("authorization", "x-api-key", "x-goog-api-key", "cookie", "x-odd")}
QUOTING = f"Cannot process '{MARK}' with the key {SECRET}"

OPENING = Conversation(f"You know the {MARK} plan.").user(f"Fix {MARK}.")
TALK = run(reread(OPENING, f"{MARK}.py"), f"grep {MARK}", f"{MARK}\n{log(0, 400)}\n{MARK}", text=f"About {MARK}.")


def with_key(request):
    return replace(request, path=f"{request.path}{'&' if '?' in request.path else '?'}key={SECRET}")


@pytest.fixture
def post(clients):
    return lambda request, **how: clients.post(with_key(request), headers=HEADERS | how.pop("headers", {}), **how)


def converse(provider, post, wire_format):
    talk = TALK.assistant(MARK).user(wire_format)
    provider.queue(Reply(MARK, (Call("call_9", "Bash", {"command": MARK}),), MARK))
    post(render(talk, wire_format, markers=True))
    post(render(replace(talk, system=f"You forgot the {MARK} plan."), wire_format, markers=True))

    request = render(reread(talk, f"{MARK}-{wire_format}.py"), wire_format, stream=True)
    provider.queue(Status(400, QUOTING), Status(429, QUOTING, {"set-cookie": SECRET}))
    provider.queue(Status(401, {"error": QUOTING}), Status(500, QUOTING.encode()), ErrorEvent(message=QUOTING), Die())
    assert [post(request).status_code for _ in range(4)] == [429, 401, 500, 200]
    with pytest.raises(httpx2.TransportError):
        post(request)


def misbehave(proxy, provider, post):
    request = render(reread(TALK, "later.py"), "anthropic", stream=True)
    provider.queue(Status(400, QUOTING))
    post(request, headers={"user-agent": "Anthropic/Python 1.0"})
    post(request, content=request.raw[:-9])
    post(request, headers={"content-encoding": SECRET})
    post(replace(request, path="/api/telemetry"))
    for step in ("conversation.decide:form_of", "engine:Engine.settle", "engine:Engine.prepare"):
        proxy.do("plant", f"pxcache_core.{step}", "raise", QUOTING)
        post(render(reread(TALK, f"{step}.py"), "chat"))
        proxy.do("catch_up")
    proxy.do("heal")


def use_a_socket(provider, clients):
    provider.queue(Status(400, QUOTING), Reply(MARK))
    with clients.socket(f"/v1/responses?key={SECRET}", HEADERS) as socket:
        socket.ping(SECRET.encode())
        socket.send(json.dumps({"type": "response.create", **render(reread(OPENING, "s.py"), "responses").body}))
        while json.loads(socket.recv())["type"] != "response.completed":
            pass
        socket.send(f'{{"type": "{MARK}')
        socket.recv()
        socket.close(reason=SECRET)


def test_secrets_stay_out_of_the_console_the_log_and_the_state_folder(proxy, provider, clients, post):
    folder = proxy.state_dir.with_name("private")
    proxy.set(pxcache_probe=True, pxcache_keep_originals="on", pxcache_profile="max")
    proxy.set(pxcache_dir=folder)
    for wire_format in FORMATS:
        converse(provider, post, wire_format)
    misbehave(proxy, provider, post)
    use_a_socket(provider, clients)
    logged = proxy.all_events()

    proxy.set(pxcache_dir=cheap_to_renew(folder / "inner"), pxcache_keep_alive=1)
    for talk in (TALK, reread(TALK, "idle.py")):
        post(render(talk, "anthropic", markers=True))
    logged += proxy.events(3)

    assert {event["kind"] for event in logged} == {"turn", "skipped", "keep_alive"}
    assert {event["outcome"] for event in logged} == {"ok", "rejected", "error", "aborted"}
    assert any(event["divergence"] for event in logged)
    assert any(seen.format and seen.format.counts for seen in provider.requests)
    assert all(SECRET in seen.path and SECRET in seen.headers["x-odd"] for seen in provider.requests)

    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert (SECRET in proxy.whole_console(), MARK in proxy.console) == (False, False)
    assert [path.name for path, content in files.items() if SECRET.encode() in content] == []
    assert {path.stem for path, content in files.items() if MARK.encode() in content} == {"ledger"}
    modes = {
        path.name: stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir()) if path.name != "inner"
    }
    assert modes == dict.fromkeys(modes, 0o600) | {"private": 0o700}
