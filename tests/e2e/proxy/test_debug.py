"""`pxcache_debug` prints the frames of a caught fault, and nothing ever prints its message."""

import httpx2
import pytest

from tests.fakes.conversation import render
from tests.fakes.rereading import reread

SECRET = "words-from-a-prompt"


@pytest.fixture(params=[False, True], ids=["off", "on"])
def check(request, proxy):
    proxy.set(pxcache_debug=request.param, termlog_verbosity="debug")

    def check(*frames):
        console = proxy.whole_console()
        assert SECRET not in console
        assert [frame in console for frame in frames] == [request.param] * len(frames)

    yield check
    proxy.set(termlog_verbosity="info")


@pytest.mark.parametrize(
    "target",
    [
        "pxcache_core.engine:Engine.prepare",
        "pxcache_core.engine:Engine.settle",
        "in-reply",
        "in-listener",
    ],
)
def test_a_fault_around_a_request(proxy, clients, check, target):
    proxy.do("plant", target, "panic", SECRET)
    assert "message_stop" in clients.post(render(reread(), "anthropic", stream=True)).text
    proxy.events(1)
    check(", in faulty\nPanicException\n")


def test_a_fault_in_the_page(proxy, check):
    proxy.do("plant", "pxcache_addon.web.view:render", "raise", SECRET)
    assert httpx2.get(f"{proxy.url}/pxcache", trust_env=False).status_code == 500
    proxy.wait_for_console("RuntimeError at .*could not make its page")
    check(", in faulty\nRuntimeError\n")


def test_a_fault_in_housekeeping(proxy, check):
    proxy.do("plant", "pxcache_addon.sqlite_ledger:SqliteLedger.prune", "raise", SECRET)
    proxy.do("keep_house")
    check(", in faulty\nRuntimeError\n")


def test_a_fault_that_the_core_logs_with_its_cause(proxy, check):
    proxy.do("log_fault_as_the_core_does", SECRET)
    check("a step failed", "\nKeyError\n", "\nValueError\n")


def test_it_shows_at_the_usual_verbosity(proxy):
    proxy.set(pxcache_debug=True)
    proxy.do("log_fault_as_the_core_does", SECRET)
    assert "pxcache debug: a step failed" in proxy.whole_console()
