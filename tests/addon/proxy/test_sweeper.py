import gc
import weakref

import pytest
from mitmproxy.test import tflow

from pxcache_addon.proxy.sweeper import Sweeper


@pytest.fixture(autouse=True)
def no_automatic_collection():
    gc.disable()
    yield
    gc.enable()


def flow_in_a_cycle():
    flow = tflow.tflow()
    flow.metadata["cycle"] = flow
    return flow


@pytest.mark.parametrize("old", [False, True])
def test_ended_flows_are_freed_once_they_outweigh_the_slack(old):
    sweeper = Sweeper(slack=(100, 100, 100))
    flow = flow_in_a_cycle()
    if old:
        gc.collect()
    sweeper.note(flow, 60)
    ended = weakref.ref(flow)
    del flow
    sweeper.note(flow_in_a_cycle(), 30)
    assert ended() is not None
    sweeper.note(flow_in_a_cycle(), 60)
    assert ended() is None


def test_flows_that_are_kept_on_purpose_cause_few_collections(monkeypatch):
    collections = []
    monkeypatch.setattr(gc, "collect", lambda generation=2: collections.append(generation))
    sweeper = Sweeper(slack=(100, 100, 100))
    kept = [tflow.tflow() for _ in range(500)]
    for flow in kept:
        sweeper.note(flow, 100)
    assert 0 < collections.count(2) < 25
