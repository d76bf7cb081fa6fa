"""Reads one log without its text, and prices each request and miss."""

from collections.abc import Iterator
from datetime import date
from functools import partial
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec import Struct

from pxcache_addon.offline.audit.catalog import Catalog
from pxcache_addon.offline.audit.misses import Loss, loss_of
from pxcache_addon.offline.audit.workers import Advance
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.offline.logs.logged import Logged, as_name
from pxcache_addon.offline.logs.reading import LogReading
from pxcache_addon.storage.zstd_binding import zstd
from pxcache_core.catalog.models import Model, ModelTable
from pxcache_core.costs.prices import Cost, cost_of

_BATCH = 100


class Row(Struct, array_like=True, gc=False):
    """One reply as it was billed. Dollars are None for a model without a price."""

    key: int
    at: float
    day: str
    project: str
    model: str
    line: int
    fresh: int
    read: int
    written: int
    output: int
    input_usd: float | None
    output_usd: float | None
    loss: Loss | None


class Scan(NamedTuple):
    log: Log
    agent: str
    conversation: str
    subscription: bool
    problem: str
    batches: list[bytes]  # of rows, encoded and compressed, which takes a fraction of the memory

    def rows(self) -> Iterator[Row]:
        for batch in self.batches:
            yield from msgspec.msgpack.decode(zstd.decompress(batch), type=list[Row])


def scan(catalog: Catalog, log: Log, advance: Advance) -> Scan:
    """Return a log's billed replies. One without a time is dated by the file."""
    reading, models = LogReading(log, keeps_text=False), catalog.models
    requests = (logged for logged in reading if logged.is_billed)
    batches, conversation, subscription, project = [], "", False, log.project
    while batch := list(islice(requests, _BATCH)):
        rows = [_row(logged, models, logged.sent.at or log.written, logged.project or project) for logged in batch]
        batches.append(zstd.compress(msgspec.msgpack.encode(rows), level=1))
        newest = batch[-1]
        conversation = newest.conversation
        subscription = newest.subscription or models.find(newest.host, newest.sent.model).host.subscription
    advance()
    return Scan(log, reading.agent, conversation, subscription, reading.problem, batches)


def priced(logged: Logged, models: ModelTable, at: float) -> tuple[Model, Cost]:
    """Return a request's model, and what the request and its reply cost."""
    find = partial(models.find, logged.host)
    model = find(logged.sent.model)
    return model, cost_of(logged.sent.usage, model, at, find)


def _row(logged: Logged, models: ModelTable, at: float, project: str) -> Row:
    (model, cost), usage = priced(logged, models, at), logged.sent.usage
    read = written = 0
    for counts in usage.passes or [usage]:
        read, written = read + (counts.read or 0), written + (counts.written or 0)
    return Row(
        key=logged.key,
        at=at,
        day=date.fromtimestamp(at).isoformat(),
        project=as_name(project),
        model=as_name(logged.sent.model),
        line=logged.line,
        fresh=max(cost.tokens - read - written, 0),
        read=read,
        written=written,
        output=usage.output or 0,
        input_usd=cost.input_usd,
        output_usd=cost.output_usd,
        loss=loss_of(logged, model, at),
    )
