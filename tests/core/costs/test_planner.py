"""The planner on ten layers of 1,000 tokens, all warm, at a read price of 0.1 and a write price of 1.25."""

import math

import pytest

from pxcache_core.catalog.models import CacheRules
from pxcache_core.costs.cache import Pricing, Shape
from pxcache_core.costs.measured import MeasuredLayers
from pxcache_core.costs.planner import Choice, Planner, Saving
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.layers import layers_of

BLOCKS = [Block(Kind.TEXT, "user", str(at), message=at, index=at, turn=at).seal() for at in range(10)]
SHAPE = Shape(MeasuredLayers(layers_of(BLOCKS)), range(0, 11_000, 1000), CacheRules())
LONG_OVERDUE = 1000


def choose(*savings, turns=100, entries=(2, 6, 10), window=10**6, cushion=math.inf):
    return Planner(SHAPE, entries, Pricing(0.1, 1.25, turns), window, cushion).choose(savings)


@pytest.mark.parametrize(("turns", "pays"), [(44, False), (46, True)])
def test_an_epoch_pays_once_the_reads_saved_exceed_the_rewrite(turns, pays):
    """Rewriting 3,200 tokens costs 3,680 more than reading them; 800 fewer save 80 on this turn and each further."""
    assert choose(Saving(6, 800, LONG_OVERDUE), turns=turns) == (Choice("pays", 6) if pays else None)


def test_it_starts_where_the_gain_is_greatest():
    assert choose(Saving(2, 20, LONG_OVERDUE), Saving(6, 900, LONG_OVERDUE)).start == 6
    assert choose(Saving(2, 950, LONG_OVERDUE), Saving(6, 900, LONG_OVERDUE)).start == 2


def test_it_waits_for_more_to_fall_due():
    assert choose(Saving(6, 800, 0)) is None


@pytest.mark.parametrize(("cushion", "pays"), [(0, False), (3680, True)])
def test_a_slow_payback_must_be_covered_by_earlier_savings(cushion, pays):
    assert bool(choose(Saving(6, 800, LONG_OVERDUE), cushion=cushion)) is pays


def test_a_quick_payback_needs_no_earlier_savings():
    assert choose(*(Saving(at, 950, LONG_OVERDUE) for at in range(6, 10)), cushion=0) == Choice("pays", 6)


def test_a_cold_cache_makes_it_free_but_a_trifle_is_left():
    assert choose(Saving(6, 800, 0), turns=0, entries=(), cushion=0) == Choice("cold", 0)
    assert choose(Saving(6, 100, 0), entries=()) is None


def test_a_nearly_full_window_overrides_the_cost():
    assert choose(Saving(6, 800, 0), turns=0, window=11_000, cushion=0) == Choice("window", 6)


def test_the_least_removal_breaks_even():
    # Keeping 1,000 warm tokens costs 0.1 + 7, and writing one again 1.25 + 7: 861 may stay.
    assert Pricing(read=0.1, write=1.25, turns=70).least_removal(1000) == 1000 - 861
