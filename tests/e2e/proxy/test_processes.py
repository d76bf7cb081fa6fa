"""What was sent stays sent across `kill -9`, a reload, and processes and requests that race."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import httpx2

from pxcache_addon.proxy import script as installed_script
from tests.fakes.conversation import render
from tests.fakes.rereading import extends, is_pointer, reread
from tests.fakes.script import PATIENCE, Hold
from tests.fakes.work import START, passes, run


def longer(talk):
    """With a result that each profile sends in another form."""
    name = f"{len(talk.turns)}.py"
    return run(reread(talk, name), f"pytest {name}", passes(name))


def test_after_kill_9_at_any_point_the_next_request_extends_the_last(start_proxy, connect, provider):
    proxy, talk = start_proxy(control=True, pxcache_mask_window=100), longer(START)  # so that no epoch falls due
    clients = connect(proxy)
    clients.post(render(talk, "anthropic", markers=True))
    points = {
        "pxcache_addon.sqlite_ledger:most_growth": "max",  # inside the transaction
        "before-send": "lossless",
        "in-reply": "balanced",
        "before-log": "observe",
    }
    for point, next_profile in points.items():
        proxy.do("catch_up")
        proxy.do("plant", point, "kill")
        talk = longer(talk)
        with suppress(httpx2.TransportError):
            clients.post(render(talk, "anthropic", markers=True))
        assert proxy.process.wait(PATIENCE) == -9
        proxy.restart(pxcache_profile=next_profile)
        assert clients.post(render(talk, "anthropic", markers=True)).status_code == 200

    assert len(provider.requests) == 7
    assert all(extends(later, earlier) for earlier, later in pairwise(provider.requests))
    assert any(block.pictures for block in provider.requests[-1].blocks)
    assert is_pointer(provider.requests[-1].results[-2])  # which `observe` would not have made
    assert [event["miss"] for event in proxy.all_events()] == [None] * 5


def race(senders, provider, rounds):
    """Send each turn through all `senders` at once, and return the one request that the provider saw of each."""
    talk, seen = START, []
    with ThreadPoolExecutor(len(senders)) as threads:
        for _ in range(rounds):
            request = render(talk := longer(talk), "chat")
            statuses = threads.map(lambda clients, request=request: clients.post(request).status_code, senders)
            assert set(statuses) == {200}
            assert len({copy.raw for copy in provider.requests[-len(senders) :]}) == 1
            seen.append(provider.requests[-1])
    return seen


def test_racing_processes_and_requests_send_one_form(start_proxy, connect, provider, proxy):
    proxy.set(pxcache_mask_window=100)  # so that no epoch falls due, whoever wins
    other = start_proxy(control=True, pxcache_dir=proxy.state_dir, pxcache_profile="lossless")
    seen = race([connect(each) for each in (proxy, other) * 3], provider, 4)
    assert all(extends(later, earlier) for earlier, later in pairwise(seen))
    assert sum(map(is_pointer, seen[-1].results)) == 4
    assert len({event["id"] for event in proxy.events(24)}) == 24
    assert "warning" not in proxy.whole_console() + other.whole_console()


def test_racing_processes_and_requests_begin_each_epoch_once(start_proxy, connect, provider, proxy):
    proxy.set(pxcache_expected_turns=40, pxcache_epoch_min_tokens=0)
    other = start_proxy(
        control=True, pxcache_dir=proxy.state_dir, pxcache_expected_turns=40, pxcache_epoch_min_tokens=0
    )
    seen = race([connect(each) for each in (proxy, other) * 3], provider, 7)
    breaks = sum(not extends(later, earlier) for earlier, later in pairwise(seen))
    assert 0 < breaks == sum(event["epoch"] is not None for event in proxy.events(42))
    assert "warning" not in proxy.whole_console() + other.whole_console()


def test_a_slow_reply_holds_up_no_other_client(proxy, provider, clients, connect):
    provider.queue(hold := Hold())
    slow = clients.stream(render(reread(), "anthropic", stream=True))
    assert connect(proxy).post(render(reread(path="b.py"), "chat")).status_code == 200
    assert [event["format"] for event in proxy.events(1)] == ["chat"]
    hold.release()
    assert b"message_stop" in slow.read()


def test_nor_does_slow_rewriting_and_a_client_that_leaves_meanwhile_is_logged_once(proxy, provider, clients):
    provider.queue(hold := Hold())
    under_way = clients.stream(render(reread(), "anthropic", stream=True))
    proxy.do("plant", "pxcache_core.conversation.decide:form_of", "stall")
    with clients.hanging_up(render(reread(path="b.py"), "chat")):
        proxy.do("wait_for_stall")
        hold.release()
        assert b"message_stop" in under_way.read()
    proxy.events(1)
    proxy.do("heal")
    proxy.events(2)
    assert [event["outcome"] for event in proxy.all_events()] == ["ok", "aborted"]


def test_no_request_waits_for_accounting_and_the_events_keep_their_order(proxy, provider, clients):
    talks = [longer(START)]
    talks += [longer(talks[0]), longer(longer(talks[0]))]
    proxy.do("plant", "pxcache_core.engine:Engine.settle", "stall")
    clients.post(render(talks[0], "anthropic"))
    proxy.do("wait_for_stall")
    for talk in (*talks[1:], replace(START, turns=()).user("Another.")):
        assert clients.post(render(talk, "anthropic")).status_code == 200
    assert all(extends(later, earlier) for earlier, later in pairwise(provider.requests[:3]))
    assert proxy.events() == []
    proxy.do("heal")
    events = proxy.all_events()
    assert [event["relation"] for event in events[:3]] == ["new", "extends", "extends"]
    assert [event["miss"] for event in events[:3]] == [None] * 3


def test_large_requests_that_stall_hold_up_no_small_one(proxy, provider, clients, connect):
    large = [render(START.user(f"{number} " + "word " * 120_000), "anthropic") for number in range(12)]
    proxy.do("plant", "pxcache_core.engine:Engine.prepare", "stall")
    with ThreadPoolExecutor(len(large)) as pool:
        sending = [pool.submit(clients.post, request) for request in large]
        proxy.do("wait_for_stall")
        proxy.do("spare_later_calls")
        assert connect(proxy).post(render(reread(), "chat")).status_code == 200
        assert len(provider.requests) == 1
        proxy.do("heal")
        assert {each.result().status_code for each in sending} == {200}


def test_a_reload_keeps_options_forms_and_open_connections(start_proxy, connect, provider, tmp_path):
    script, state = shutil.copy(installed_script.__file__, tmp_path), tmp_path / "state"
    proxy = start_proxy(script=script, pxcache_dir=state, pxcache_hosts="localhost", pxcache_profile="lossless")
    clients = connect(proxy)
    provider.queue(hold := Hold())
    under_way = clients.stream(render(reread(), "anthropic", stream=True))
    with clients.socket() as socket:
        (state / "models.toml").write_text("[models")
        os.utime(script, (time.time() + 9,) * 2)
        proxy.wait_for_console("(?s)(is on with the lossless profile.*){2}")
        assert "models.toml" in proxy.console
        socket.send(json.dumps({"type": "response.create", **render(reread(path="b.py"), "responses").body}))
        socket.recv()
    hold.release()
    assert b"message_stop" in under_way.read()
    clients.post(render(reread(reread(), "c.py"), "anthropic"))

    before, _, after = provider.requests
    assert extends(after, before)
    assert all(is_pointer(seen.results[-1]) for seen in provider.requests)
    assert "Traceback" not in proxy.console
    proxy.stop()  # at once: the last event must still reach the log
    assert sorted(event["format"] for event in proxy.events()) == ["anthropic", "anthropic", "responses"]
    assert proxy.process.returncode == 0
