import random

import pytest

from pxcache_addon.offline.audit.sampling import sample
from pxcache_addon.offline.audit.spending import Share


def history(logs):
    pick, shares = random.Random(0), []
    for number in range(logs):
        requests = 1 + int(pick.expovariate(1 / 80))
        usd = requests * pick.uniform(0.02, 0.1)
        shares.append(Share(None, "pi", str(number), requests, usd, lost_usd=usd * pick.random() ** 2))
    return shares


@pytest.mark.parametrize("logs", [1, 3, 50, 3000])
@pytest.mark.parametrize("most", [1, 30, 2000])
def test_a_sample_keeps_to_its_size_unless_one_log_exceeds_it_and_stands_for_the_whole_bill(logs, most):
    shares = history(logs)
    picks = sample(shares, most)
    requests = sum(pick.share.requests for pick in picks)
    assert requests <= most or len(picks) == 1
    assert requests >= min(most, sum(share.requests for share in shares)) / 2
    assert sum(pick.usd for pick in picks) == pytest.approx(sum(share.input_usd for share in shares))


def test_a_sample_has_the_historys_share_of_misses():
    shares = history(3000)
    lost = sum(pick.usd * pick.share.lost_usd / pick.share.input_usd for pick in sample(shares, 2000))
    assert lost == pytest.approx(sum(share.lost_usd for share in shares), rel=0.02)


def test_logs_without_a_price_are_not_simulated():
    assert sample([Share(None, "pi", "", requests=5)], 9) == sample(history(3), 0) == []
