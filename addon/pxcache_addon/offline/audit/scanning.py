"""Reads one log without its text, and works out the bill and the cache miss of each reply."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec import Struct

from pxcache_addon.offline.audit.heads import HeadGuess, HeadRead, HeadSizes
from pxcache_addon.offline.audit.misses import MissFinder
from pxcache_addon.offline.audit.workers import Catalog
from pxcache_addon.offline.fields import as_name
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.offline.logs.logged import Logged, Ties
from pxcache_addon.offline.logs.reading import LogReading
from pxcache_addon.storage.zstd_binding import zstd
from pxcache_core.catalog.models import Model, ModelTable
from pxcache_core.costs.prices import Cost, cost_of
from pxcache_core.diagnostics.causes import Miss
from pxcache_core.diagnostics.event import Bill, Event
from pxcache_core.prompt.usage import Usage

_BATCH = 100


class BilledReply(Struct, array_like=True, gc=False):
    """A reply in a log, as a worker process hands it on. An event would take several times as long to pass."""

    key: int  # the same for all copies of the reply
    line: int
    at: float
    project: str
    session: str
    model: str
    # The counts are those of all the reply's passes together, since the audit shows every token that was billed.
    input: int
    read: int
    written: int
    output: int
    units: float
    input_usd: float | None
    output_usd: float | None
    miss: Miss | None
    guess: HeadGuess | None = None

    def as_event(self) -> Event:
        """Return the event that the proxy would have logged, had it only watched the request."""
        bill = Bill(
            billed_basis="reported",
            direct_basis="unchanged",
            billed_tokens=self.input,
            direct_tokens=self.input,
            saved_tokens=0,
            billed_units=self.units,
            direct_units=self.units,
            billed_usd=self.input_usd,
            direct_usd=self.input_usd,
            saved_usd=0.0,
            output_usd=self.output_usd,
        )
        usage = Usage(input=self.input, read=self.read, written=self.written, output=self.output)
        return Event(
            id="", time=self.at, kind="turn", host="", model=self.model, usage=usage, bill=bill, miss=self.miss
        )


class Scan(NamedTuple):
    """What one log holds."""

    log: Log
    agent: str
    conversation: str
    subscription: bool
    is_on_bedrock: bool
    ties: Ties
    problem: str | None
    batches: list[bytes]  # of replies, encoded and compressed, which takes a fraction of the memory
    head_reads: list[HeadRead]

    def replies(self, heads: HeadSizes) -> Iterator[BilledReply]:
        """Yield the replies. The reads in `heads`, which this log adds to, help to explain their misses."""
        for read in self.head_reads:
            heads.learn(read)
        for batch in self.batches:
            for reply in msgspec.msgpack.decode(zstd.decompress(batch), type=list[BilledReply]):
                if reply.miss and reply.guess:
                    reply.miss = heads.confirm(reply.miss, reply.guess)
                yield reply


def scan(catalog: Catalog, log: Log) -> Scan:
    """Return a log's billed replies. One without a time is dated by the file."""
    models = catalog.models
    reading = LogReading(log, keeps_text=False)
    requests = (logged for logged in reading if logged.is_billed)
    folder_project = log.project
    misses = MissFinder()
    batches = []
    conversation = ""
    subscription = False
    is_on_bedrock = False
    while batch := list(islice(requests, _BATCH)):
        replies = [_billed(logged, models, logged.sent.at or log.written, folder_project, misses) for logged in batch]
        batches.append(zstd.compress(msgspec.msgpack.encode(replies), level=1))
        newest = batch[-1]
        conversation = newest.conversation
        subscription = newest.subscription or models.find(newest.host, newest.sent.model).host.subscription
        is_on_bedrock = newest.is_on_bedrock
    return Scan(
        log=log,
        agent=reading.agent,
        conversation=conversation,
        subscription=subscription,
        is_on_bedrock=is_on_bedrock,
        ties=reading.ties,
        problem=reading.problem,
        batches=batches,
        head_reads=misses.heads.reads,
    )


def priced(logged: Logged, models: ModelTable, at: float) -> tuple[Model, Cost]:
    """Return a request's model, and what the request and its reply cost."""
    find = partial(models.find, logged.host)
    model = find(logged.sent.model)
    return model, cost_of(logged.sent.usage, model, at, find)


def _billed(logged: Logged, models: ModelTable, at: float, folder_project: str, misses: MissFinder) -> BilledReply:
    model, cost = priced(logged, models, at)
    usage = logged.sent.usage
    read = 0
    written = 0
    for counts in usage.passes or [usage]:
        read += counts.read or 0
        written += counts.written or 0
    miss, guess = misses.find(logged, model, at) or (None, None)
    return BilledReply(
        key=logged.key,
        line=logged.line,
        at=at,
        project=as_name(logged.project or folder_project),
        session=logged.conversation and as_name(logged.conversation),
        model=as_name(logged.sent.model),
        input=max(cost.tokens, read + written),
        read=read,
        written=written,
        output=usage.output or 0,
        units=cost.units,
        input_usd=cost.input_usd,
        output_usd=cost.output_usd,
        miss=miss,
        guess=guess,
    )
