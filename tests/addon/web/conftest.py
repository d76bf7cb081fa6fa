from contextlib import ExitStack

import pytest

from tests.addon.web.shown import Watched


@pytest.fixture
def watch(tmp_path):
    """`watch(...)` is a Watched with a history."""
    with ExitStack() as cleanup:

        def start(*arguments, **options):
            agent = Watched(*arguments, folder=tmp_path, **options)
            cleanup.callback(agent.history.close)
            return agent

        yield start
