from pxcache_core.prompt.lru import Lru


def test_the_least_recently_used_goes_first():
    cache = Lru(2)
    cache.put("a", 0)
    cache.put("b", 1)
    assert cache.get("a") == 0
    cache.put("c", 2)
    assert cache.get_many("abc") == {"a": 0, "c": 2}


def test_the_newest_stays_however_heavy():
    cache = Lru(10)
    cache.put("a", 1)
    cache.put("b", 2, 99)
    assert cache.get_many("ab") == {"b": 2}


def test_replacing_or_popping_an_entry_frees_its_weight():
    cache = Lru(10)
    for key in "aab":
        cache.put(key, key, 5)
    assert (cache.pop("b"), cache.pop("b")) == ("b", None)
    cache.put("c", "c", 5)
    assert list(cache.get_many("abc")) == ["a", "c"]


def test_when_all_were_used_the_oldest_goes():
    cache = Lru(2)
    for key in "abc":
        cache.put(key, key)
        cache.get_many("abc")
    assert cache.values() == ["b", "c"]
