"""A request whose twin is stored between any two of its reads sends the twin's bytes."""

from dataclasses import replace

import pytest

from pxcache_core.conversation.request import Request
from pxcache_core.engine import Engine
from pxcache_core.steps.settings import Settings
from pxcache_core.store.interface import MemoryLedger
from tests.fakes.conversation import render
from tests.fakes.rereading import reread

LOSSLESS = Settings.of("lossless")


class InterruptedLedger(MemoryLedger):
    """Runs `interruption` once, after the read with that number has fetched its records."""

    reads_left, interruption = 0, None

    def read(self, keys):
        found = super().read(keys)
        self.reads_left -= 1
        if self.reads_left == 0:
            self.interruption()
        return found


def request(talk):
    rendered = render(talk, "chat")
    return Request(rendered.host, rendered.path, rendered.raw, 0.0)


@pytest.mark.parametrize("system", ["You are a careful coding agent.", "You are a hasty one."])
@pytest.mark.parametrize("read", [1, 2])
def test_the_twins_forms_go_out(read, system):
    engine, twins = Engine(ledger := InterruptedLedger()), []
    engine.prepare(request(reread()), LOSSLESS)
    later = request(replace(reread(reread(), "b.py"), system=system))
    ledger.reads_left = read
    ledger.interruption = lambda: twins.append(engine.prepare(later, LOSSLESS))
    overtaken = engine.prepare(later, LOSSLESS)
    assert [overtaken.body] == [twin.body for twin in twins]
    assert len(overtaken.body) < len(later.body)
