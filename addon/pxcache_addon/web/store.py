"""Recent requests, in a bounded part of memory. It holds plain values, never an exchange or a parsed body.

A request repeats nearly all of the one before it, so its lists are stored in runs and its changes by digest,
and only those that are new take work or room.
"""

import copy
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Generic, TypeVar

from msgspec import Struct, msgpack, structs

from pxcache_addon.totals import Amount, Causes, Totals
from pxcache_addon.web.changes import Change, Edit, changes_in
from pxcache_core.diagnose.branches import Relation
from pxcache_core.diagnose.event import Event, LayerReport
from pxcache_core.diagnose.examiner import Detail, Findings
from pxcache_core.layers import Layer
from pxcache_core.lru import Lru
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.prompt import Kind

T = TypeVar("T")

CAPACITY = 32_000_000  # bytes

_MOST_CONVERSATIONS = 50
_MOST_REQUESTS = 500  # of one conversation
_ENTRY_BYTES = 300  # what a key and its place in a table take
_RUN = 32
_TITLE_CHARS = 120


@dataclass
class Conversation:
    """The one whose id is empty holds the requests that belong to none."""

    id: str
    title: str = ""
    model: str = ""
    last: float = 0.0
    totals: Totals = field(default_factory=Totals)
    requests: deque[str] = field(default_factory=lambda: deque(maxlen=_MOST_REQUESTS))  # the newest ids, oldest first


@dataclass(frozen=True)
class Overview:
    """A copy, which another thread may read."""

    totals: Totals
    causes: dict[str, Amount]  # what misses lost, dearest first
    conversations: list[Conversation]  # newest first


@dataclass(frozen=True)
class Request:
    """A list is None once it has had to make room."""

    event: Event
    detail: Detail
    layers: list[Layer] | None
    earlier: list[Layer] | None
    edits: list[Edit] | None


class _Record(Struct):
    event: Event  # without its layers
    detail: Detail = Detail()
    reports: list[int] = []
    layers: list[int] = []
    earlier: list[int] = []
    edits: list[int] = []
    blocks: int = 0  # how many the client sent
    settled: int = 0  # how many layers precede its newest turn


class _Runs(Generic[T]):
    """Lists of one type, as the keys of their runs."""

    def __init__(self, shelf: Lru[int, bytes], kind: type[list[T]]) -> None:
        self._shelf, self._decode = shelf, msgpack.Decoder(kind).decode

    def put(self, items: Sequence[T], like: Sequence[int] = (), shared: int = 0) -> list[int]:
        """`items` are known to begin with the first `shared` of the list `like`."""
        kept = like[: shared // _RUN] if self.has(like) else ()
        return [*kept, *self._put(items[len(kept) * _RUN :])]

    def extend(self, keys: Sequence[int], items: Sequence[T]) -> list[int]:
        return [*keys[:-1], *self._put([*(self.get(keys[-1:]) or ()), *items])]

    def has(self, keys: Sequence[int]) -> bool:
        return self._shelf.get_many(keys).keys() >= set(keys)

    def _put(self, items: Sequence[T]) -> list[int]:
        runs = [msgpack.encode(items[at : at + _RUN]) for at in range(0, len(items), _RUN)]
        keys = list(map(hash, runs))
        known = self._shelf.get_many(keys)
        for key, run in zip(keys, runs, strict=True):
            if key not in known:
                self._shelf.put(key, *_weighed(run))
        return keys

    def get(self, keys: Sequence[int]) -> list[T] | None:
        runs = self._shelf.get_many(keys)
        return [item for key in keys for item in self._decode(runs[key])] if runs.keys() >= set(keys) else None


class Store:
    """`add` and `overview` are for one thread; the rest are for any."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self._totals = Totals()
        self._causes = Causes()
        self._conversations: dict[str, Conversation] = {}  # oldest first
        self._records: Lru[str, bytes] = Lru(capacity // 5)
        runs: Lru[int, bytes] = Lru(capacity // 5)
        self._reports, self._layers = _Runs(runs, list[LayerReport]), _Runs(runs, list[Layer])
        self._edits = _Runs(runs, list[Edit])
        self._changes: Lru[bytes, Change] = Lru(capacity * 3 // 5)

    @property
    def revision(self) -> int:
        return self._totals.requests

    def add(self, event: Event, exchange: Exchange | None = None, findings: Findings | None = None) -> None:
        bare = structs.replace(event, layers=[])
        record = self._detailed(bare, exchange, findings) if exchange and findings else _Record(bare)
        self._records.put(event.id, *_weighed(msgpack.encode(record)))
        self._totals.add(event)
        if event.miss:
            self._causes.add(event.miss)
        self._file(event, exchange)

    def _detailed(self, bare: Event, exchange: Exchange, findings: Findings) -> _Record:
        before, reports = self._record(bare.compared_with), findings.event.layers
        grows = before is not None and _only_adds_to(before.event, bare) and self._edits.has(before.edits)
        base = before if before and grows else _Record(bare)
        edits = self._keep_changes(exchange, base.blocks, drawn=bare.pages is not None)
        newest = sum(1 for _ in takewhile(lambda layer: layer.stability == "dynamic", reversed(reports)))
        return _Record(
            bare,
            findings.detail,
            edits=self._edits.extend(base.edits, edits),
            reports=self._reports.put(reports, base.reports, base.settled),
            layers=self._layers.put(findings.layers, base.layers, base.settled),
            earlier=before.layers if before else self._layers.put(findings.earlier),
            blocks=len(exchange.job.prompt.blocks),
            settled=len(reports) - newest,
        )

    def _keep_changes(self, exchange: Exchange, start: int, *, drawn: bool) -> list[Edit]:
        found = list(changes_in(exchange, start, drawn=drawn)) if exchange.changed else []
        known = self._changes.get_many([edit.key for edit, _ in found])
        for edit, make in found:
            if edit.key not in known:
                change = make()
                self._changes.put(edit.key, change, change.weight + 2 * _ENTRY_BYTES)
        return [edit for edit, _ in found]

    def _file(self, event: Event, exchange: Exchange | None) -> None:
        talk = self._conversations.pop(event.conversation, None)
        if talk is None:
            talk = Conversation(event.conversation, _title(exchange) if exchange and event.conversation else "")
        if talk.id and (event.kind == "turn" or not talk.model):
            talk.model = event.model[:_TITLE_CHARS]
        talk.last = event.time
        talk.totals.add(event)
        talk.requests.append(event.id)
        self._conversations[talk.id] = talk
        if len(self._conversations) > _MOST_CONVERSATIONS:
            del self._conversations[next(iter(self._conversations))]

    def overview(self) -> Overview:
        conversations = [
            replace(talk, totals=copy.copy(talk.totals), requests=talk.requests.copy())
            for talk in reversed(self._conversations.values())
        ]
        return Overview(copy.copy(self._totals), self._causes.dearest_first(), conversations)

    def __contains__(self, event_id: str) -> bool:
        return self._records.get(event_id) is not None

    def events(self, ids: Iterable[str]) -> list[Event]:
        """Those that are still here, without their layers."""
        return [record.event for record in map(self._record, ids) if record]

    def request(self, event_id: str) -> Request | None:
        if (record := self._record(event_id)) is None:
            return None
        record.event.layers = self._reports.get(record.reports) or []
        layers, earlier = self._layers.get(record.layers), self._layers.get(record.earlier)
        return Request(record.event, record.detail, layers, earlier, self._edits.get(record.edits))

    def change(self, key: bytes) -> Change | None:
        return self._changes.get(key)

    def _record(self, event_id: str) -> _Record | None:
        encoded = self._records.get(event_id)
        return msgpack.decode(encoded, type=_Record) if encoded else None


def _only_adds_to(earlier: Event, event: Event) -> bool:
    """Whether all that `earlier` held went out again just as it did then."""
    is_plain = not (event.miss or event.warnings or earlier.warnings) and earlier.relation is not Relation.CONTINUES
    is_alike = (earlier.model, earlier.removed_in_conversation) == (event.model, event.removed_in_conversation)
    return event.relation is Relation.EXTENDS and is_plain and is_alike


def _weighed(encoded: bytes) -> tuple[bytes, int]:
    exact = bytes(memoryview(encoded))  # the encoder leaves spare room, which `getsizeof` does not see
    return exact, sys.getsizeof(exact) + _ENTRY_BYTES


def _title(exchange: Exchange) -> str:
    """The first words that someone typed. Agents put their own context ahead of those, in tags."""
    texts = (block.text[: 4 * _TITLE_CHARS] for block in exchange.job.prompt.blocks if block.kind is Kind.TEXT)
    typed = next((text for text in texts if not text.lstrip().startswith("<")), "")
    return " ".join(typed.split())[:_TITLE_CHARS]
