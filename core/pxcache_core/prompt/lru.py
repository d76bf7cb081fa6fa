"""A cache that several threads may share, bounded by the weight of what it holds."""

import threading
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import Generic, TypeVar

from cachetools import LRUCache

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    """A `cachetools.LRUCache` under a lock. The newest entry always stays, however heavy it is."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: LRUCache[K, tuple[V, int]] = LRUCache(capacity, getsizeof=itemgetter(1))
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
        if entry is None:
            return None
        return entry[0]

    def values(self) -> list[V]:
        """Return all values. This counts as a use of each."""
        with self._lock:
            return [value for value, _ in self._entries.values()]

    def put(self, key: K, value: V, weight: int = 1) -> None:
        with self._lock:
            self._entries.pop(key, None)
            self._entries[key] = (value, min(weight, self._capacity))

    def pop(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.pop(key, None)
        if entry is None:
            return None
        return entry[0]

    def drop_where(self, is_dropped: Callable[[K], bool]) -> None:
        with self._lock:
            for key in list(filter(is_dropped, self._entries)):
                del self._entries[key]
