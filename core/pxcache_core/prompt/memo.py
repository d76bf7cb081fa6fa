"""Avoids redoing work for the part of a list that the conversation's last request already had."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress, count
from operator import ne
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_USUAL_TAIL = 24  # lists mostly differ only within so many items of the end


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return how many items open both lists. It is fast where they are the same objects."""
    shortest = min(len(one), len(other))
    start = max(shortest - _USUAL_TAIL, 0)
    if start and one[:start] != other[:start]:
        start = 0
    differences = map(ne, one[start:shortest], other[start:shortest])
    return next(compress(count(start), differences), shortest)


class PrefixMemo:
    """Keeps the last input and results of each named computation. Any thread may use it."""

    def __init__(self) -> None:
        self.kept: dict[str, Any] = {}  # whatever else is to last as long as the conversation does, by name
        self._last: dict[str, tuple[Hashable, Sequence[Any], list[Any]]] = {}

    def map(self, name: str, items: Sequence[T], work: Callable[[T, R | None], R], given: Hashable = None) -> list[R]:
        """Return `work(item, previous result)` for each item. `given` is whatever else the results depend on."""
        was_given, earlier_items, earlier_results = self._last.get(name, (given, (), []))
        kept = common_length(earlier_items, items) if was_given == given else 0
        results = earlier_results[:kept]
        for item in items[kept:]:
            previous = results[-1] if results else None
            results.append(work(item, previous))
        self._last[name] = given, items, results
        return results
