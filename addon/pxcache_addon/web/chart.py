"""The geometry of a conversation's chart: across in percent, so that it fits any width, and down in pixels."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from pxcache_core.diagnose.event import Event

_TOP, _BASE = 26, 176
_FEWEST_SLOTS = 16
_MOST_LABELS = 12
_FILL = 0.72  # of a slot's width


class Piece(NamedTuple):
    name: str
    y: float
    height: float


class Bar(NamedTuple):
    event: Event
    number: int
    middle: float
    pieces: list[Piece]  # drawn in this order
    top: float
    labelled: bool


class Chart(NamedTuple):
    bars: list[Bar]
    slot: float
    width: float  # of a bar
    ticks: dict[int, float]  # tokens -> y
    base: int = _BASE


def chart(events: Mapping[int, Event]) -> Chart:
    """`events` are by their number in the conversation."""
    slot = 100 / max(len(events), _FEWEST_SLOTS)
    highest = max((max(_direct(event), sum(split(event).values())) for event in events.values()), default=0)
    step = _round_up(highest / 4)
    ceiling = max(math.ceil(highest / step), 1) * step
    scale = (_BASE - _TOP) / ceiling
    every = _round_up(len(events) / _MOST_LABELS)
    bars = []
    for at, (number, event) in enumerate(events.items()):
        pieces, y = [Piece("direct", _BASE - _direct(event) * scale, _direct(event) * scale)], float(_BASE)
        for name, count in split(event).items():
            y -= count * scale
            pieces.append(Piece(name, y, count * scale))
        drawn = [piece for piece in pieces if piece.height]
        bars.append(Bar(event, number, (at + 0.5) * slot, drawn, min(y, pieces[0].y), number % every == 0))
    return Chart(bars, slot, slot * _FILL, {count: _BASE - count * scale for count in range(0, ceiling + 1, step)})


def split(event: Event) -> dict[str, int]:
    """Input tokens by what the cache did with them, from the bottom of a bar up."""
    usage = event.usage
    if usage.read is None or usage.fresh is None:
        return {"unreported": event.bill.billed_tokens} if event.bill else {}
    return {"read": usage.read, "written": usage.written or 0, "fresh": usage.fresh}


def _direct(event: Event) -> int:
    return event.bill.direct_tokens if event.bill else 0


def _round_up(value: float) -> int:
    """To 1, 2 or 5 times a power of ten."""
    power: int = 10 ** math.floor(math.log10(max(value, 1)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= value)
