"""Turns an event into rows of figures, and sums of such rows back into totals."""

import re
from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256
from operator import add
from typing import Any

import msgspec

from pxcache_addon.history.schema import AMOUNTS, COUNTS, MILLI, NANO, UNITS
from pxcache_addon.reporting.totals import Amount, Totals
from pxcache_core.diagnostics.event import Event

Figures = Sequence[float]  # in the order of their layout's columns
Part = tuple[str, str, Figures]  # with its part and name, which are empty for the main figures

NO_TAGS = ",,"
DRAW = "draw"  # the part of a request in the holdout; its name is the group and the draw
TOOLS = "tools"  # the part for what its tools cost; its name is that of their list

_RARE = [field.name for field in msgspec.structs.fields(Totals) if field.type is Amount and field.name not in AMOUNTS]
_NAMED = [field.name for field in msgspec.structs.fields(Totals) if field.type == dict[str, Amount]]
_BLANK = msgspec.structs.astuple(Event(id="", time=-1, kind="", host=""))
_LONGEST_KEY = 200  # in bytes; PostgreSQL indexes rows of up to 2704, and one may hold eight tags and three other keys
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class Sums(dict[tuple[Any, ...], list[float]]):
    """Adds up rows by key. Each value is the earliest time, the latest, and the figures."""

    def add(self, under: tuple[Any, ...], earliest: float, latest: float, figures: Figures) -> None:
        if (held := self.get(under)) is None:
            self[under] = [earliest, latest, *figures]
        else:
            self[under] = [min(held[0], earliest), max(held[1], latest), *map(add, held[2:], figures)]


def key(text: str) -> str:
    """Return text as every database can index it: short, and without NUL. Different texts stay different."""
    if not _UNSTORABLE.search(text) and len(text.encode()) <= _LONGEST_KEY:
        return text
    digest = sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    start = _UNSTORABLE.sub("", text).encode()[: _LONGEST_KEY - 17].decode(errors="ignore")
    return f"{start}#{digest}"


def tools_key(names: Iterable[str]) -> str:
    return "#" + sha256("\n".join(names).encode(errors="surrogatepass")).hexdigest()[:32]


def tag_key(tag: str) -> str:
    return key(tag.replace(",", "\0"))  # a comma would end it in a list


def tag_list(tags: Iterable[str]) -> str:
    """Return tags as the `tags` columns hold them."""
    return f",{','.join(sorted(map(tag_key, tags)))},"


def tags_in(listed: str) -> list[str]:
    return [tag for tag in listed.split(",") if tag]


def encode(event: Event) -> str:
    """Return the event as JSON, without its tools, its default values and what grows with its conversation."""
    values = zip(Event.__struct_fields__, msgspec.structs.astuple(event), _BLANK, strict=True)
    kept = {name: value for name, value, default in values if value != default}
    kept |= {"id": event.id, "kind": event.kind, "host": event.host}
    for name in ("layers", "tools"):
        kept.pop(name, None)
    if event.epoch:
        kept["epoch"] = msgspec.structs.replace(event.epoch, chunks=())
    return msgspec.json.encode(kept).decode()


decode = msgspec.json.Decoder(Event).decode


def parts_of(event: Event) -> Iterator[Part]:
    """Yield the rows that hold `Totals.of([event])`, and that of the event's tools."""
    totals = Totals.of([event])
    own = [getattr(totals, name) for name in COUNTS] + [round(getattr(totals, name) * MILLI) for name in UNITS]
    for name in AMOUNTS:
        own += _flat(getattr(totals, name))
    yield "", "", tuple(map(float, own))
    for part in _RARE:
        if (amount := getattr(totals, part)).requests:
            yield part, "", part_figures(amount)
    for part in _NAMED:
        for name, amount in getattr(totals, part).items():
            yield part, key(name), part_figures(amount)
    if tools := event.tools:
        yield TOOLS, tools_key(tools.sent), part_figures(Amount.of(sum(tools.sent.values()), tools.usd))


def part_figures(amount: Amount, units: float = 0, typed_turns: int = 0, rereads: int = 0) -> Figures:
    return tuple(map(float, (*_flat(amount), round(units * MILLI), typed_turns, rereads)))


def set_part(totals: Totals, part: str, name: str, figures: Figures) -> None:
    """Put the sums of one part into `totals`. A part that totals do not hold is left out."""
    if not part:
        for column, value in zip(COUNTS, figures, strict=False):
            setattr(totals, column, int(value))
        for column, value in zip(UNITS, figures[len(COUNTS) :], strict=False):
            setattr(totals, column, value / MILLI)
        for at, column in enumerate(AMOUNTS):
            setattr(totals, column, amount_in(figures, len(COUNTS) + len(UNITS) + 4 * at))
    elif part in _RARE:
        setattr(totals, part, amount_in(figures))
    elif part in _NAMED:
        getattr(totals, part)[name] = amount_in(figures)


def _flat(amount: Amount) -> tuple[int, int, int, int]:
    return amount.requests, amount.tokens, round((amount.usd or 0) * NANO), amount.unpriced


def amount_in(figures: Figures, at: int = 0) -> Amount:
    requests, tokens, usd, unpriced = figures[at : at + 4]
    return Amount.summed(int(requests), int(tokens), usd / NANO, int(unpriced))
