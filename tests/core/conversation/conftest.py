from contextlib import ExitStack, closing

import pytest

from pxcache_addon.storage.waiting import waiting_at_most
from tests.fakes.ledgers import sample_ledger
from tests.fakes.script import PATIENCE


@pytest.fixture(params=["sqlite", "postgres"])
def open_sample(request, tmp_path):
    """`open_sample("2")` is the ledger that the release with that version wrote, in each kind of store."""
    store = request.getfixturevalue("store") if request.param == "postgres" else None
    with ExitStack() as opened, waiting_at_most(PATIENCE):
        yield lambda name: opened.enter_context(closing(sample_ledger(name, tmp_path, store)))
