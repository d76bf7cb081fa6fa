from pxcache_core.prompt.lru import Lru


def held(cache):
    return [key for key in "abc" if cache.get(key) is not None]


def test_the_least_recently_used_goes_first():
    cache = Lru(2)
    cache.put("a", 0)
    cache.put("b", 1)
    assert cache.get("a") == 0
    cache.put("c", 2)
    assert held(cache) == ["a", "c"]
    assert cache.values() == [0, 2]


def test_peeking_is_no_use():
    cache = Lru(2)
    cache.put("a", 0)
    cache.put("b", 1)
    assert (cache.peek("a"), cache.peek("c")) == (0, None)
    cache.put("c", 2)
    assert held(cache) == ["b", "c"]


def test_the_newest_stays_however_heavy():
    cache = Lru(10)
    cache.put("a", 1)
    cache.put("b", 2, 99)
    assert held(cache) == ["b"]


def test_replacing_or_popping_an_entry_frees_its_weight():
    cache = Lru(10)
    for key in "aab":
        cache.put(key, key, 5)
    assert (cache.pop("b"), cache.pop("b")) == ("b", None)
    cache.put("c", "c", 5)
    assert held(cache) == ["a", "c"]


def test_entries_can_be_dropped_by_their_keys():
    cache = Lru(3)
    for key in "abc":
        cache.put(key, key)
    cache.drop_where("b".__ne__)
    assert held(cache) == ["b"]
