"""Lays out a chart of stacked bars, which the macro `bar_chart` in `templates/chart.html` draws as SVG.

Positions across are in percent, so that a chart fits any width. Positions down are in pixels.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta

from pxcache_addon.reporting.numbers import tokens

_TOP = 26
_BASE = 176
_FEWEST_SLOTS = 16
_BAR_SHARE = 0.72  # of the width of its slot
_MOST_NUMBER_LABELS = 12
_MOST_DATE_LABELS = 5
_MOST_BARS = 92
_LEAST_USD = 0.01


@dataclass(frozen=True)
class Column:
    """What one bar shows."""

    parts: Mapping[str, float]  # from the bottom up; each name is a CSS class
    direct: float = 0  # the amount without pxcache, which is drawn behind the parts
    tooltip: str = ""
    link: str = ""
    marks: Sequence[str] = ()  # symbols above the bar: "epoch", "miss", "failed" or "renewal"
    is_selected: bool = False
    label: str = ""  # under the bar; the chart sets it
    year: str = ""  # under the label; the chart sets it


@dataclass(frozen=True)
class Piece:
    """One rectangle of a bar."""

    name: str
    y: float
    height: float


@dataclass(frozen=True)
class Bar:
    column: Column
    middle: float
    top: float
    pieces: list[Piece]  # in the order of drawing


@dataclass(frozen=True)
class Chart:
    bars: list[Bar]
    slot_width: float
    bar_width: float
    ticks: dict[str, float]  # the height of each label on the vertical axis
    base: int = _BASE


def token_chart(columns: Mapping[int, Column]) -> Chart:
    """Return a chart of tokens with a bar for each request. The keys are the requests' numbers."""
    label_every = _round_up(len(columns) / _MOST_NUMBER_LABELS, least=1)
    shown = []
    for number, column in columns.items():
        label = str(number) if number % label_every == 0 else ""
        shown.append(replace(column, label=label))
    return _stacked(shown, 1, lambda count: tokens(int(count)).replace(".0k", "k"))


def latest_days(days: Collection[str], most_days: int) -> list[str]:
    """Return the ISO dates from the first of `days` to the last, idle days included, but only the last `most_days`."""
    first = date.fromisoformat(min(days))
    last = date.fromisoformat(max(days))
    count = min((last - first).days + 1, most_days)
    return [str(last - timedelta(days=ago)) for ago in reversed(range(count))]


def daily_chart(columns: Mapping[str, Column]) -> Chart:
    """Return a chart of dollars with a bar for each day. The keys are dates as `latest_days` gives them."""
    label_every = math.ceil(max(len(columns), _FEWEST_SLOTS) / _MOST_DATE_LABELS)
    shown = []
    for number, (name, column) in enumerate(columns.items(), 1):
        day = date.fromisoformat(name)
        days_ago = len(columns) - number
        label = f"{day:%b} {day.day}" if days_ago % label_every == 0 else ""
        shown.append(replace(column, label=label))
    return _stacked(shown, _LEAST_USD, _dollar_tick)


def periods_of(first: date, last: date) -> tuple[str, list[date]]:
    """Return the shortest of day, week, month and year that fits these days into a chart, and the start of each."""
    days = [first + timedelta(days=number) for number in range((last - first).days + 1)]
    starts = {
        "day": days,
        "week": [day for day in days if day == first or day.weekday() == 0],
        "month": [day for day in days if day == first or day.day == 1],
    }
    for period, found in starts.items():
        if len(found) <= _MOST_BARS:
            return period, found
    return "year", [day for day in starts["month"] if day == first or day.month == 1]


def dated_chart(columns: Mapping[date, Column]) -> Chart:
    """Return a chart of dollars with a bar for each period, by its start. The axis gives dates with their years."""
    last = len(columns) - 1
    gaps = math.floor(last / max(len(columns), _FEWEST_SLOTS) * _MOST_DATE_LABELS)
    labelled = {round(gap * last / max(gaps, 1)) for gap in range(gaps + 1)}
    shown = [
        replace(column, label=f"{start:%b} {start.day}", year=str(start.year)) if number in labelled else column
        for number, (start, column) in enumerate(columns.items())
    ]
    return _stacked(shown, _LEAST_USD, _dollar_tick)


def _dollar_tick(usd: float) -> str:
    return f"${usd:,.2f}".removesuffix(".00")


def _stacked(columns: Sequence[Column], least_step: float, tick_label: Callable[[float], str]) -> Chart:
    slot_width = 100 / max(len(columns), _FEWEST_SLOTS)
    highest = max((max(column.direct, sum(column.parts.values())) for column in columns), default=0)
    step = _round_up(highest / 4, least_step)
    steps = max(math.ceil(highest / step), 1)
    scale = (_BASE - _TOP) / (steps * step)
    bars = [_bar(column, (index + 0.5) * slot_width, scale) for index, column in enumerate(columns)]
    ticks = {tick_label(index * step): _BASE - index * step * scale for index in range(steps + 1)}
    return Chart(bars, slot_width, slot_width * _BAR_SHARE, ticks)


def _bar(column: Column, middle: float, scale: float) -> Bar:
    direct = Piece("direct", _BASE - column.direct * scale, column.direct * scale)
    pieces = [direct]
    y = float(_BASE)
    for name, value in column.parts.items():
        y -= value * scale
        pieces.append(Piece(name, y, value * scale))
    return Bar(column, middle, min(y, direct.y), [piece for piece in pieces if piece.height > 0])


def _round_up(value: float, least: float) -> float:
    """Round up to 1, 2 or 5 times a power of ten."""
    power: float = 10 ** math.floor(math.log10(max(value, least)))
    return next(power * digit for digit in (1, 2, 5, 10) if power * digit >= value)
