"""The Proxy harness itself, on a bare mitmdump."""

import pytest

from tests.fakes.conversation import Conversation, render
from tests.fakes.proxy import ProxyExited

REQUEST = render(Conversation().user("Hello"), "anthropic")


def test_a_restart_keeps_the_address_and_takes_new_options(provider, start_proxy, connect):
    proxy = start_proxy(script=None)
    clients = connect(proxy)
    killed = proxy.process
    clients.post(REQUEST)
    proxy.restart(modify_headers="/~q/x-run/second")
    clients.post(REQUEST)
    assert killed.returncode == -9
    assert [exchange.headers.get("x-run") for exchange in provider.requests] == [None, "second"]


def test_a_failed_start_shows_the_console(start_proxy, tmp_path):
    script = tmp_path / "broken.py"
    script.write_text("import no_such_module")
    with pytest.raises(ProxyExited, match="no_such_module"):
        start_proxy(script=script)


def test_events_are_whole_lines_in_the_order_of_their_requests(start_proxy, tmp_path):
    (tmp_path / "events.jsonl").write_text('{"time": 2}\n{"time": 1}\n{"time"')
    proxy = start_proxy(script=None)
    proxy.options["pxcache_dir"] = tmp_path
    assert proxy.events(at_least=2) == [{"time": 1}, {"time": 2}]
    proxy.kill()
    with pytest.raises(ProxyExited, match="3 events"):
        proxy.events(at_least=3)
