"""Shadow checks through a real proxy, against a model that acts differently when it sees a pointer."""

import json

import pytest
from click.testing import CliRunner

from pxcache_addon.cli import main
from tests.fakes.clients import KEY
from tests.fakes.conversation import FORMATS, render
from tests.fakes.rereading import extends, is_pointer, reread
from tests.fakes.script import Call, Reply, Status
from tests.fakes.work import prose, run

KEYED = {"x-api-key": KEY}


def model(seen):
    command = "rm a.py" if any(map(is_pointer, seen.results)) else "pytest"
    return Reply("", (Call(f"call_{id(seen)}", "Bash", {"command": command}),))


@pytest.fixture(autouse=True)
def checking(proxy, provider):
    proxy.set(pxcache_shadow_percent="100", pxcache_keep_alive=0)
    provider.script = model


def report(proxy, *arguments):
    return CliRunner().invoke(main, ["report", "--dir", str(proxy.state_dir), *arguments]).stdout


@pytest.mark.parametrize("wire_format", FORMATS)
def test_a_check_finds_the_difference_and_leaves_the_conversation_alone(proxy, provider, clients, wire_format):
    assert "pytest" not in clients.post(render(reread(), wire_format, stream=True), headers=KEYED).text
    turn, *_, last = proxy.events(4)
    real, changed, original, repeat = provider.requests
    assert (changed.blocks, original.raw) == (real.blocks, repeat.raw)
    assert not any(map(is_pointer, original.results))
    found = last["shadow"]
    assert (found["request"], found["differs"], found["repeat_differs"]) == (turn["id"], 1, False)
    totals = json.loads(report(proxy, "--json"))
    assert totals["billed"]["tokens"] == sum(seen.usage.total for seen in provider.requests)
    assert totals["shadow"]["by_step"]["repeats"]["checks"] == 1
    assert "too little data" in report(proxy)
    proxy.set(pxcache_shadow_percent="0")
    clients.post(render(run(reread(), "ls", "a.py"), wire_format), headers=KEYED)
    assert extends(provider.requests[-1], real)


@pytest.mark.parametrize(
    ("headers", "tools", "cap", "reason"),
    [
        ({"authorization": "Bearer sk-ant-oat01-made-up"}, [], "10", "no API key"),
        (KEYED, [{"type": "web_search_20250305", "name": "web_search"}], "10", "server-side tools"),
        (KEYED, [], "0.01", "the day's cap"),
    ],
)
def test_what_may_not_be_checked_sends_nothing(proxy, provider, clients, headers, tools, cap, reason):
    proxy.set(pxcache_shadow_day_usd=cap)
    request = render(reread(), "anthropic")
    request.body["tools"] += tools
    clients.post(request, headers=headers)
    assert (proxy.events(2)[1]["shadow"]["unchecked"], len(provider.requests)) == (reason, 1)
    assert reason in report(proxy)
    assert json.loads(report(proxy, "--json"))["requests"] == 1


def test_a_failed_request_ends_the_check(proxy, provider, clients):
    provider.queue(Reply("Done."), Status(529))
    clients.post(render(reread(), "anthropic"), headers=KEYED)
    assert (proxy.events(2)[1]["shadow"]["unchecked"], len(provider.requests)) == ("a request failed", 2)


def test_the_report_shows_the_holdout(proxy, provider, clients):
    proxy.set(pxcache_holdout_percent="100")
    for step in reread().steps():
        clients.post(request := render(step, "anthropic"), headers=KEYED)
    assert {event["profile"] for event in proxy.events(4)} == {"observe"}
    assert provider.requests[-1].raw == request.raw
    assert "0 conversations treated, 1 held out" in report(proxy)


def test_a_request_that_a_gateway_gave_up_on_counts_at_its_worst(proxy, provider, clients):
    provider.queue(Reply("Done."), Status(504))
    clients.post(render(reread(), "anthropic"), headers=KEYED)
    assert proxy.events(2)[1]["bill"]["billed_usd"] > (provider.requests[0].usage.total * 1.25 + 1024 * 5) * 10 / 1e6


def test_checks_stop_where_the_limit_on_output_is_ignored(proxy, provider, clients):
    provider.queue(Reply("Done."), essay := Reply(prose("essay", 1000)))
    clients.post(render(reread(), "anthropic"), headers=KEYED)
    assert proxy.events(2)[1]["bill"]["billed_usd"] > essay.tokens * 50 / 1e6
    clients.post(render(reread(path="b.py"), "anthropic"), headers=KEYED)
    assert (proxy.events(4)[3]["shadow"]["unchecked"], len(provider.requests)) == ("an earlier check overran", 3)
