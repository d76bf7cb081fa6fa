"""Avoids redoing work for the part of a list that the conversation's last request already had."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return how many items open both lists. It is fast where they are the same objects."""
    return next(compress(count(), map(ne, one, other)), min(len(one), len(other)))


class PrefixMemo:
    """Keeps the last input and results of each named computation. Any thread may use it."""

    def __init__(self) -> None:
        self._last: dict[str, tuple[Hashable, Sequence[Any], list[Any]]] = {}

    def map(self, name: str, items: Sequence[T], work: Callable[[T, R | None], R], given: Hashable = None) -> list[R]:
        """Return `work(item, previous result)` for each item. `given` is whatever else the results depend on."""
        was_given, earlier, results = self._last.get(name, (given, (), []))
        results = results[: common_length(earlier, items)] if was_given == given else []
        for item in items[len(results) :]:
            results.append(work(item, results[-1] if results else None))
        self._last[name] = given, items, results
        return results
