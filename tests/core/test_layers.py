import pytest

from pxcache_core.layers import label, layers_as_sent, layers_of, prefix_hashes
from tests.core.diagnose.talks import opened, worked
from tests.fakes.conversation import FORMATS
from tests.fakes.driver import Driver


@pytest.mark.parametrize("wire_format", FORMATS)
def test_reusing_the_client_s_layers_gives_the_same_as_starting_afresh(wire_format):
    talk = worked(worked(worked(opened(), tokens=20), tokens=2000), tokens=20)
    exchange = Driver(wire_format, "max", markers=True).play(talk)[-1].exchange
    blocks, sent, estimate = exchange.job.prompt.blocks, exchange.rewrite.blocks, exchange.job.estimator.blocks
    own, afresh = layers_of(blocks, estimate(blocks)), layers_of(sent, estimate(sent))

    assert layers_as_sent(sent, own, estimate) == afresh != own
    assert prefix_hashes(afresh, prefix_hashes(afresh[:3])) == prefix_hashes(afresh)


@pytest.mark.parametrize("name", ["", "Read", "mcp__github__create_issue", "functions.exec", "a" * 128])
def test_a_name_is_logged_as_it_is(name):
    assert label(name) == name


@pytest.mark.parametrize("name", ["two words", "line\n", "\x1b[2J", "读取文件", "a" * 129])
def test_what_could_be_prose_is_logged_as_a_hash(name):
    assert (label(name)[0], len(label(name))) == ("#", 9)
    assert label(name) != label(name + "!")
