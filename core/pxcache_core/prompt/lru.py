"""A thread-safe cache bounded by the weight of what it holds."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, TypeVar

from msgspec import Struct

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _Entry(Struct):
    value: Any
    weight: int
    was_used: bool = False


class Lru(Generic[K, V]):
    """Drops the entries that were not used lately, but always keeps the newest, however heavy.

    A request looks up hundreds, so a use only marks an entry. It moves to the back when its turn to go has come.
    """

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[K, _Entry] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        return self.get_many((key,)).get(key)

    def get_many(self, keys: Iterable[K]) -> dict[K, V]:
        found = {}
        with self._lock:
            for key in keys:
                if entry := self._entries.get(key):
                    found[key], entry.was_used = entry.value, True
        return found

    def values(self) -> list[V]:
        with self._lock:
            return [entry.value for entry in self._entries.values()]

    def put(self, key: K, value: V, weight: int = 1) -> None:
        with self._lock:
            self._remove(key)
            while self._room < weight and self._entries:
                oldest, entry = self._entries.popitem(last=False)
                if entry.was_used:
                    self._entries[oldest], entry.was_used = entry, False
                else:
                    self._room += entry.weight
            self._entries[key] = _Entry(value, weight)
            self._room -= weight

    def pop(self, key: K) -> V | None:
        with self._lock:
            return self._remove(key)

    def drop_where(self, is_dropped: Callable[[K], bool]) -> None:
        with self._lock:
            for key in list(filter(is_dropped, self._entries)):
                self._remove(key)

    def _remove(self, key: K) -> V | None:
        entry = self._entries.pop(key, None)
        self._room += entry.weight if entry else 0
        return entry.value if entry else None
