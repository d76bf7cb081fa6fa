"""The text and layers of recent requests, which the history leaves out, in a bounded part of memory.

It holds plain values, never an exchange or a parsed body. A request repeats nearly all of the one before it, so its
lists are stored in runs and its changes by digest, and only those that are new take work or room.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Generic, TypeVar

from msgspec import Struct, msgpack, structs

from pxcache_addon.reporting.changes import Change, Edit, changes_in
from pxcache_core.diagnostics.branches import Relation
from pxcache_core.diagnostics.diagnoser import Detail, Diagnosis
from pxcache_core.diagnostics.event import Event, LayerReport
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import BlockFingerprint
from pxcache_core.prompt.lru import Lru

K = TypeVar("K", str, bytes)
T = TypeVar("T")

CAPACITY = 32_000_000  # bytes

_ENTRY_BYTES = 300  # what a key and its place in a table take
_RUN = 32
_TITLE_CHARS = 120


@dataclass(frozen=True)
class Request:
    """A list is None once it has had to make room."""

    event: Event
    detail: Detail
    layers: list[BlockFingerprint] | None
    earlier: list[BlockFingerprint] | None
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


class _ByTenant(Generic[K, T]):
    """A bounded table in which each tenant has keys of its own."""

    def __init__(self, capacity: int) -> None:
        self._entries: Lru[tuple[str, K], tuple[str, K, T]] = Lru(capacity)

    def get(self, tenant: str, key: K) -> T | None:
        found = self._entries.get((tenant, key))
        return found[2] if found else None

    def put(self, tenant: str, key: K, value: T, size: int) -> None:
        self._entries.put((tenant, key), (tenant, key, value), size + 2 * _ENTRY_BYTES)

    def forget(self, is_erased: Callable[[str], bool]) -> None:
        for tenant, key, _ in self._entries.values():
            if is_erased(tenant):
                self._entries.pop((tenant, key))


class Store:
    """`add` is for one thread; the rest are for any. Text is kept by tenant, since two may send the same."""

    def __init__(self, capacity: int = CAPACITY) -> None:
        self.revision = 0  # grows with every request
        self._records: Lru[str, bytes] = Lru(capacity // 5)
        runs: Lru[int, bytes] = Lru(capacity // 5)
        self._reports, self._layers = _Runs(runs, list[LayerReport]), _Runs(runs, list[BlockFingerprint])
        self._edits = _Runs(runs, list[Edit])
        self._changes: _ByTenant[bytes, Change] = _ByTenant(capacity * 11 // 20)
        self._titles: _ByTenant[str, str] = _ByTenant(capacity // 20)

    def add(self, event: Event, exchange: Exchange | None = None, diagnosis: Diagnosis | None = None) -> None:
        bare = structs.replace(event, layers=[])
        record = self._detailed(bare, exchange, diagnosis) if exchange and diagnosis else _Record(bare)
        self._records.put(event.id, *_weighed(msgpack.encode(record)))
        if exchange and event.conversation and not self.title(event.tenant, event.conversation):
            title = _title(exchange)
            self._titles.put(event.tenant, event.conversation, title, sys.getsizeof(title))
        self.revision += 1

    def _detailed(self, bare: Event, exchange: Exchange, diagnosis: Diagnosis) -> _Record:
        before, reports = self._record(bare.compared_with), diagnosis.event.layers
        grows = before is not None and _only_adds_to(before.event, bare) and self._edits.has(before.edits)
        base = before if before and grows else _Record(bare)
        edits = self._keep_changes(bare.tenant, exchange, base.blocks, drawn=bare.pages is not None)
        newest = sum(1 for _ in takewhile(lambda layer: layer.stability == "dynamic", reversed(reports)))
        return _Record(
            bare,
            diagnosis.detail,
            edits=self._edits.extend(base.edits, edits),
            reports=self._reports.put(reports, base.reports, base.settled),
            layers=self._layers.put(diagnosis.layers, base.layers, base.settled),
            earlier=before.layers if before else self._layers.put(diagnosis.earlier),
            blocks=len(exchange.prompt.blocks),
            settled=len(reports) - newest,
        )

    def _keep_changes(self, tenant: str, exchange: Exchange, start: int, *, drawn: bool) -> list[Edit]:
        found = list(changes_in(exchange, start, drawn=drawn)) if exchange.changed else []
        for edit, make in found:
            if self.change(tenant, edit.key) is None:
                change = make()
                self._changes.put(tenant, edit.key, change, change.weight)
        return [edit for edit, _ in found]

    def forget(self, is_erased: Callable[[str], bool]) -> None:
        """Drop the requests and the text of the tenants that were purged."""
        self._changes.forget(is_erased)
        self._titles.forget(is_erased)
        for encoded in self._records.values():
            if is_erased((event := msgpack.decode(encoded, type=_Record).event).tenant):
                self._records.pop(event.id)

    def __contains__(self, event_id: str) -> bool:
        return self._records.get(event_id) is not None

    def request(self, event_id: str) -> Request | None:
        if (record := self._record(event_id)) is None:
            return None
        record.event.layers = self._reports.get(record.reports) or []
        layers, earlier = self._layers.get(record.layers), self._layers.get(record.earlier)
        return Request(record.event, record.detail, layers, earlier, self._edits.get(record.edits))

    def change(self, tenant: str, key: bytes) -> Change | None:
        return self._changes.get(tenant, key)

    def title(self, tenant: str, conversation: str) -> str:
        return self._titles.get(tenant, conversation) or ""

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
    """Return the first words that someone typed. Agents put their own context ahead of those, in tags."""
    texts = (block.text[: 4 * _TITLE_CHARS] for block in exchange.prompt.blocks if block.kind is Kind.TEXT)
    typed = next((text for text in texts if not text.lstrip().startswith("<")), "")
    return " ".join(typed.split())[:_TITLE_CHARS]
