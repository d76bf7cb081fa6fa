from contextlib import closing

import pytest

from pxcache_addon.storage.opening import history_of
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, tmp_path_factory):
    """Returns a function that opens one empty history, once for each call, as several proxies would."""
    store = StoreUrl.parse(request.getfixturevalue("store")) if request.param == "postgres" else None
    state = State(tmp_path_factory.mktemp("history"), store)
    return lambda: history_of(state)


@pytest.fixture
def history(connect):
    with closing(connect()) as opened:
        yield opened
