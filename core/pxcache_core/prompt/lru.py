"""A cache that several threads may share, bounded by the weight of what it holds."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class Lru(Generic[K, V]):
    """Drops the entries that were used longest ago. The newest entry always stays, however heavy it is.

    `cachetools.LRUCache` does the same in pure Python, which is too slow for the request path.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()  # each value with its weight, oldest first
        self._weight = 0
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None:
                return None
            self._entries.move_to_end(key)
        return entry[0]

    def peek(self, key: K) -> V | None:
        """Return a value without counting that as a use. It never waits for another thread."""
        entry = self._entries.get(key)
        return entry[0] if entry else None

    def values(self) -> list[V]:
        """Return all values, beginning with the one that was used longest ago."""
        with self._lock:
            return [value for value, _ in self._entries.values()]

    def put(self, key: K, value: V, weight: int = 1) -> None:
        with self._lock:
            self._remove(key)
            self._weight += weight
            while self._entries and self._weight > self._capacity:
                self._remove(next(iter(self._entries)))
            self._entries[key] = (value, weight)

    def pop(self, key: K) -> V | None:
        with self._lock:
            return self._remove(key)

    def drop_where(self, is_dropped: Callable[[K], bool]) -> None:
        with self._lock:
            for key in list(filter(is_dropped, self._entries)):
                self._remove(key)

    def _remove(self, key: K) -> V | None:
        value, weight = self._entries.pop(key, (None, 0))
        self._weight -= weight
        return value
