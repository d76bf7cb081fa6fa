"""The geometry of the page's bar charts: across in percent, so that they fit any width, and down in pixels."""

import math
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any, NamedTuple

from pxcache_addon.reporting.figures import Figures as Totals
from pxcache_core.diagnostics.event import Event

MOST_DAYS = 31

_TOP, _BASE = 26, 176
_FEWEST_SLOTS = 16
_FILL = 0.72  # of a slot's width
_MOST_NUMBERS, _MOST_DATES = 12, 5  # under the bars
_LEAST_USD = 0.0001


class Piece(NamedTuple):
    name: str
    y: float
    height: float


class Bar(NamedTuple):
    subject: Any  # an event, or a day's totals
    label: int | date
    middle: float
    pieces: list[Piece]  # drawn in this order
    top: float
    labelled: bool


class Chart(NamedTuple):
    bars: list[Bar]
    slot: float
    width: float  # of a bar
    ticks: dict[float, float]  # value -> y
    base: int = _BASE


class _Column(NamedTuple):
    subject: Any
    label: int | date
    direct: float  # what it would have been without pxcache
    parts: Mapping[str, float]  # from the bottom up
    labelled: bool


def chart(events: Mapping[int, Event]) -> Chart:
    """Return a bar chart of the input tokens of `events`, which are keyed by their number in the conversation."""
    every = _round_up(len(events) / _MOST_NUMBERS, least=1)
    columns = [
        _Column(event, number, event.bill.direct_tokens if event.bill else 0, split(event), number % every == 0)
        for number, event in events.items()
    ]
    return _stacked(columns, least_step=1)


def daily_chart(days: Mapping[str, Totals]) -> Chart:
    """Return a bar chart of the bills of the latest `days`, which are keyed by their date. Idle days are gaps."""
    first, last = date.fromisoformat(min(days)), date.fromisoformat(max(days))
    count = min((last - first).days + 1, MOST_DAYS)
    every = math.ceil(max(count, _FEWEST_SLOTS) / _MOST_DATES)
    columns = []
    for back in reversed(range(count)):
        day = last - timedelta(back)
        totals = days.get(day.isoformat(), Totals())
        parts = {"output": totals.output.usd or 0.0, "input": totals.billed.usd or 0.0}
        columns.append(_Column(totals, day, parts["output"] + (totals.direct.usd or 0.0), parts, back % every == 0))
    return _stacked(columns, _LEAST_USD)


def split(event: Event) -> dict[str, int]:
    """Return the input tokens by what the cache did with them, from the bottom of a bar up."""
    usage = event.usage
    if usage.read is None or usage.fresh is None:
        return {"unreported": event.bill.billed_tokens} if event.bill else {}
    return {"read": usage.read, "written": usage.written or 0, "fresh": usage.fresh}


def _stacked(columns: Sequence[_Column], least_step: float) -> Chart:
    slot = 100 / max(len(columns), _FEWEST_SLOTS)
    highest = max((max(column.direct, sum(column.parts.values())) for column in columns), default=0)
    step = _round_up(highest / 4, least_step)
    steps = max(math.ceil(highest / step), 1)
    scale = (_BASE - _TOP) / (steps * step)
    bars = []
    for at, (subject, label, direct, parts, labelled) in enumerate(columns):
        pieces, y = [Piece("direct", _BASE - direct * scale, direct * scale)], float(_BASE)
        for name, value in parts.items():
            y -= value * scale
            pieces.append(Piece(name, y, value * scale))
        drawn = [piece for piece in pieces if piece.height > 0]
        bars.append(Bar(subject, label, (at + 0.5) * slot, drawn, min(y, pieces[0].y), labelled))
    return Chart(bars, slot, slot * _FILL, {at * step: _BASE - at * step * scale for at in range(steps + 1)})


def _round_up(value: float, least: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power: float = 10 ** math.floor(math.log10(max(value, least)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= value)
