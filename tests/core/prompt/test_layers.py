import pytest

from pxcache_core.agents.content import Bucket
from pxcache_core.costs.measured import MeasuredLayers
from pxcache_core.prompt.layers import label, layers_of
from pxcache_core.prompt.memo import PrefixMemo
from tests.core.diagnostics.talks import opened, worked
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import Driver


def known_of(layers):
    hashes = [layers.hashes[length] for length in range(len(layers) + 1)]
    return hashes, layers.marked, layers.chars, layers.called, list(layers.sums(dict.fromkeys(Bucket, 1.3)))


@pytest.mark.parametrize("wire_format", FORMATS)
def test_a_memo_of_other_requests_gives_the_same_as_starting_afresh(wire_format):
    talk, memo = worked(worked(worked(opened(), tokens=20), tokens=2000), tokens=20), PrefixMemo()
    like = MeasuredLayers()
    for sent in Driver(wire_format, "max", markers=True).play(talk):
        for blocks in (sent.exchange.prompt.blocks, sent.exchange.blocks):
            afresh = layers_of(blocks, sent.exchange.context.estimator.measure)
            assert layers_of(blocks, sent.exchange.context.estimator.measure, memo) == afresh
            like = MeasuredLayers(afresh, like)
            assert known_of(like) == known_of(MeasuredLayers(afresh))


@pytest.mark.parametrize("name", ["", "Read", "mcp__github__create_issue", "functions.exec", "a" * 128])
def test_a_name_is_logged_as_it_is(name):
    assert label(name) == name


@pytest.mark.parametrize("name", ["two words", "line\n", "\x1b[2J", "读取文件", "a" * 129])
def test_what_could_be_prose_is_logged_as_a_hash(name):
    assert (label(name)[0], len(label(name))) == ("#", 9)
    assert label(name) != label(name + "!")
