"""genai-prices inside mitmdump, in whichever release installs beside it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fakes.conversation import render
from tests.fakes.rereading import first_read


def test_an_unlisted_model_is_priced_and_no_other_client_waits_for_that(proxy, provider, clients, connect):
    proxy.do("plant", "pxcache_core.catalog.models:find_listing", "stall")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(clients.post, render(first_read(), "chat", model="o3-2025-04-16"))
        proxy.do("wait_for_stall")
        assert connect(proxy).post(render(first_read(path="b.py"), "anthropic")).status_code == 200
        proxy.events(1)
        proxy.do("heal")
        assert waiting.result().status_code == 200
    seen = provider.requests[-1]
    bill = proxy.events(2)[0]["bill"]
    assert bill["billed_usd"] == pytest.approx(seen.usage.total * 2 / 1e6)  # o3 costs $2 a million
