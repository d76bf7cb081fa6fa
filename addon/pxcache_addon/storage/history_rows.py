"""How an event and its figures are written as rows of the history, and read back.

The figures that nearly every request has are the columns of its main row. Each rarer amount is a row of its own, which
is named by a `part` and a `name`, such as the part "causes" with the name "entry expired". So a new kind of amount
needs no new column.
"""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from hashlib import sha256
from typing import NamedTuple

import msgspec
from msgspec import structs

from pxcache_addon.reporting.figures import Amount, Figures, figures_of
from pxcache_addon.storage.sql import NANO
from pxcache_core.diagnostics.event import Event, LayerBase, LayerReport, ToolUse

MAIN = ""  # the part of a main row
DRAW = "draw"  # the part of a request in the holdout; its name is the group and the draw
TOOLS = "tools"  # the part for what a request's tools cost; its name is the `tools_key` of their list
MILLI = 1e3  # price units are stored as whole thousandths

_COUNTS = ("requests", "failed", "skipped", "input_tokens", "read_tokens", "written_tokens")
_UNITS = ("billed_units", "direct_units")
_USUAL_AMOUNTS = ("billed_reported", "billed_estimated", "saved_measured", "saved_estimated", "direct", "output")
_RARE_AMOUNTS = ("direct_without_output", "saved_without_output", "epochs", "renewals", "recovered", "shadow_checks")
_NAMED_AMOUNTS = ("causes", "rereads")

RARE_PARTS = (*_RARE_AMOUNTS, *_NAMED_AMOUNTS)
AMOUNT_COLUMNS = ("requests", "tokens", "usd", "unpriced")
_COLUMNS_OF = {amount: tuple(f"{amount}_{column}" for column in AMOUNT_COLUMNS) for amount in _USUAL_AMOUNTS}
MAIN_COLUMNS = (*_COUNTS, *_UNITS, *(column for columns in _COLUMNS_OF.values() for column in columns))
DRAW_COLUMNS = (*AMOUNT_COLUMNS, "units", "typed_turns", "rereads")

_DEFAULTS = structs.asdict(Event(version=-1, id="", time=-1, kind="", host=""))
_LONGEST_KEY = 200  # in bytes; PostgreSQL indexes rows of up to 2704, and one may hold eight tags and four other keys
_UNSTORABLE = re.compile("[\0\ud800-\udfff]")


class RollUp(NamedTuple):
    """A table of sums, with a row for each value of its key. A row knows its earliest and latest time."""

    table: str
    key: tuple[str, ...]
    left_out: str  # the part that nothing asks it for


# The smallest comes first. Each key holds the columns of the keys before it.
BY_DAY = RollUp("history_by_day", ("part", "day", "name", "model"), DRAW)
BY_TENANT = RollUp("history_by_tenant", (*BY_DAY.key, "tenant", "tags"), DRAW)
BY_CONVERSATION = RollUp("history_by_conversation", (*BY_TENANT.key, "conversation"), TOOLS)
ROLL_UPS = (BY_DAY, BY_TENANT, BY_CONVERSATION)


class FigureRow(NamedTuple):
    part: str
    name: str
    values: dict[str, float]  # by column


def figure_rows(event: Event) -> Iterator[FigureRow]:
    """Yield the rows that hold `figures_of(event)`, and a row for the cost of the event's tools."""
    figures = figures_of(event)
    values = {column: float(getattr(figures, column)) for column in _COUNTS}
    for column in _UNITS:
        values[column] = round(getattr(figures, column) * MILLI, 0)
    for name, columns in _COLUMNS_OF.items():
        values |= amount_values(getattr(figures, name), columns)
    yield FigureRow(MAIN, "", values)
    for part in _RARE_AMOUNTS:
        amount = getattr(figures, part)
        if amount.requests:
            yield FigureRow(part, "", amount_values(amount))
    for part in _NAMED_AMOUNTS:
        for name, amount in getattr(figures, part).items():
            yield FigureRow(part, key(name), amount_values(amount))
    if event.tools:
        cost = Amount.of(sum(event.tools.sent.values()), event.tools.usd)
        yield FigureRow(TOOLS, tools_key(event.tools.sent), amount_values(cost))


def main_figures(values: Mapping[str, float]) -> Figures:
    """Return the figures in a sum of main rows."""
    figures = Figures(first=values["earliest"], last=values["latest"])
    for column in _COUNTS:
        setattr(figures, column, int(values[column]))
    for column in _UNITS:
        setattr(figures, column, values[column] / MILLI)
    for name, columns in _COLUMNS_OF.items():
        setattr(figures, name, amount_in(values, columns))
    return figures


def set_part(figures: Figures, part: str, name: str, amount: Amount) -> None:
    """Put the sum of one part's rows into `figures`."""
    if part in _NAMED_AMOUNTS:
        getattr(figures, part)[name] = amount
    else:
        setattr(figures, part, amount)


def amount_values(amount: Amount, columns: tuple[str, ...] = AMOUNT_COLUMNS) -> dict[str, float]:
    requests, tokens, usd, unpriced = columns
    return {
        requests: float(amount.requests),
        tokens: float(amount.tokens),
        usd: round((amount.usd or 0) * NANO, 0),
        unpriced: float(amount.unpriced),
    }


def amount_in(values: Mapping[str, float], columns: tuple[str, ...] = AMOUNT_COLUMNS) -> Amount:
    requests, tokens, usd, unpriced = columns
    return Amount.summed(int(values[requests]), int(values[tokens]), values[usd] / NANO, int(values[unpriced]))


def key(text: str) -> str:
    """Return text as every database can index it: short, and without NUL. Different texts stay different."""
    if not _UNSTORABLE.search(text) and len(text.encode()) <= _LONGEST_KEY:
        return text
    digest = sha256(text.encode(errors="surrogatepass")).hexdigest()[:16]
    start = _UNSTORABLE.sub("", text).encode()[: _LONGEST_KEY - 17].decode(errors="ignore")
    return f"{start}#{digest}"


def tools_key(names: Iterable[str]) -> str:
    return "#" + sha256("\n".join(names).encode(errors="surrogatepass")).hexdigest()[:32]


def tag_list(tags: Iterable[str]) -> str:
    """Return tags as the `tags` columns hold them, as in ",a=1,b=2,"."""
    keys = [key(tag.replace(",", "\0")) for tag in tags]  # a comma would end a tag
    return f",{','.join(sorted(keys))},"


def tags_in(listed: str) -> list[str]:
    return [tag for tag in listed.split(",") if tag]


class _Details(msgspec.Struct, omit_defaults=True):
    """The long lists of an event, which are read only when that one event is shown."""

    base: LayerBase | None = None
    layers: list[LayerReport] = []
    tools: ToolUse | None = None
    chunks: tuple[str, ...] = ()


_decode_event = msgspec.json.Decoder(Event).decode
_decode_details = msgspec.json.Decoder(_Details).decode


def encode_event(event: Event) -> str:
    """Return the event as JSON, without its details and its default values."""
    kept = {name: value for name, value in structs.asdict(event).items() if value != _DEFAULTS[name]}
    kept |= {"id": event.id, "kind": event.kind, "host": event.host}
    for name in ("base", "layers", "tools"):
        kept.pop(name, None)
    if event.epoch:
        kept["epoch"] = structs.replace(event.epoch, chunks=())
    return msgspec.json.encode(kept).decode()


def decode_event(stored: str) -> Event:
    event = _decode_event(stored)
    if not stored.startswith('{"version"'):  # as a history of version 1 stored it
        event.version = 1
    return event


def encode_details(event: Event) -> bytes:
    chunks = event.epoch.chunks if event.epoch else ()
    return zlib.compress(msgspec.json.encode(_Details(event.base, event.layers, event.tools, chunks)), level=1)


def with_details(event: Event, stored: bytes | None) -> Event:
    """Return a decoded event as it was logged. One from a history of version 1 may have no stored details."""
    if stored is None:
        return event
    details = _decode_details(zlib.decompress(stored))
    epoch = event.epoch and structs.replace(event.epoch, chunks=details.chunks)
    return structs.replace(event, base=details.base, layers=details.layers, tools=details.tools, epoch=epoch)
