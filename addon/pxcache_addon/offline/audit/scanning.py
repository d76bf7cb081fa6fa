"""Reads one log without its text, and works out the bill and the cache miss of each reply."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import islice
from typing import NamedTuple

import msgspec
from msgspec import Struct

from pxcache_addon.offline.audit.workers import Catalog
from pxcache_addon.offline.logs.finding import Log
from pxcache_addon.offline.logs.logged import Head, Logged, Sent
from pxcache_addon.offline.logs.reading import LogReading
from pxcache_addon.storage.zstd_binding import zstd
from pxcache_core.catalog.models import CacheRules, Model, ModelTable, plain_id
from pxcache_core.costs.prices import Cost, cost_of
from pxcache_core.diagnostics.causes import RECOUNT_ERROR, HeadChange, Miss, MissFacts, find_cause, price_miss
from pxcache_core.diagnostics.diff import compare_tools
from pxcache_core.diagnostics.event import Bill, Event
from pxcache_core.prompt.layers import label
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
    problem: str | None
    batches: list[bytes]  # of replies, encoded and compressed, which takes a fraction of the memory

    def replies(self) -> Iterator[BilledReply]:
        for batch in self.batches:
            yield from msgspec.msgpack.decode(zstd.decompress(batch), type=list[BilledReply])


def scan(catalog: Catalog, log: Log) -> Scan:
    """Return a log's billed replies. One without a time is dated by the file."""
    models = catalog.models
    reading = LogReading(log, keeps_text=False)
    requests = (logged for logged in reading if logged.is_billed)
    folder_project = log.project
    batches = []
    conversation = ""
    subscription = False
    while batch := list(islice(requests, _BATCH)):
        replies = [_billed(logged, models, logged.sent.at or log.written, folder_project) for logged in batch]
        batches.append(zstd.compress(msgspec.msgpack.encode(replies), level=1))
        newest = batch[-1]
        conversation = newest.conversation
        subscription = newest.subscription or models.find(newest.host, newest.sent.model).host.subscription
    return Scan(log, reading.agent, conversation, subscription, reading.problem, batches)


def priced(logged: Logged, models: ModelTable, at: float) -> tuple[Model, Cost]:
    """Return a request's model, and what the request and its reply cost."""
    find = partial(models.find, logged.host)
    model = find(logged.sent.model)
    return model, cost_of(logged.sent.usage, model, at, find)


def _billed(logged: Logged, models: ModelTable, at: float, folder_project: str) -> BilledReply:
    model, cost = priced(logged, models, at)
    usage = logged.sent.usage
    read = 0
    written = 0
    for counts in usage.passes or [usage]:
        read += counts.read or 0
        written += counts.written or 0
    return BilledReply(
        key=logged.key,
        line=logged.line,
        at=at,
        project=_as_name(logged.project or folder_project),
        session=logged.conversation and _as_name(logged.conversation),
        model=_as_name(logged.sent.model),
        input=max(cost.tokens, read + written),
        read=read,
        written=written,
        output=usage.output or 0,
        units=cost.units,
        input_usd=cost.input_usd,
        output_usd=cost.output_usd,
        miss=_miss(logged, model, at),
    )


def _miss(logged: Logged, model: Model, at: float) -> Miss | None:
    """Return the request's miss, or None if it read all that the one before it had sent, or if the log cannot tell."""
    usage = logged.sent.usage
    earlier = logged.earlier
    if earlier is None or usage.read is None or usage.summed or earlier.usage.summed:
        return None
    resent = min(earlier.usage.input or 0, usage.input or 0)
    lost = resent - usage.read
    if lost <= model.cache.step + RECOUNT_ERROR * resent:
        return None
    verdict = find_cause(_facts(logged, earlier, model.cache))
    return price_miss(verdict, lost, usage, model.at_tiers(usage.tiers), at, is_reported=True)


def _facts(logged: Logged, earlier: Sent, rules: CacheRules) -> MissFacts:
    sent = logged.sent
    usage = sent.usage
    before = earlier.usage
    pause = sent.at - earlier.at if sent.at and earlier.at else 0
    is_same_model = plain_id(sent.model) == plain_id(earlier.model)
    cached_before = (before.read or 0) + (before.written or 0)
    return MissFacts(
        minimum=rules.minimum,
        earlier_model=None if is_same_model else label(_as_name(earlier.model)),
        expired_after=pause if pause > rules.seconds(earlier.lifetime) else None,
        settings=_changed_settings(earlier, sent),
        head=_head_change(earlier.head, sent.head),
        earlier_too_short=(before.input or 0) < rules.minimum and not usage.read,
        earlier_wrote_nothing=rules.kind == "explicit" and cached_before <= (usage.read or 0),
        logged_compaction=logged.compacted,
        agent_updated=sent.version != earlier.version,
        became_shorter=(usage.input or 0) < (before.input or 0) * (1 - RECOUNT_ERROR),
    )


def _changed_settings(earlier: Sent, sent: Sent) -> list[str]:
    if sent.effort != earlier.effort:
        return ["effort"]
    if sent.usage.tiers != earlier.usage.tiers:
        return ["speed or service tier"]
    return []


def _head_change(before: Head | None, after: Head | None) -> HeadChange | None:
    if before is None or after is None:
        return None
    return HeadChange(
        tools=compare_tools(_loaded_tools(before), _loaded_tools(after)), system=before.system != after.system
    )


def _loaded_tools(head: Head) -> list[tuple[str, object]]:
    return [
        (label(_as_name(str(tool.get("name") or ""))), tool) for tool in head.tools if not tool.get("defer_loading")
    ]


@lru_cache(maxsize=256)
def _as_name(text: str) -> str:
    """Return a logged name as it can be shown, without the halves of characters that JSON allows and UTF-8 does not."""
    return text.encode(errors="replace").decode() or "unknown"
