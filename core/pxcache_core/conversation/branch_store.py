"""What the ledger keeps of answered requests, to compare later ones with.

A conversation is one line of requests until it forks, and each such branch has one record: that of its newest request.
The `CacheState` under any request's turn key names its branch. A request repeats nearly all of the one before it, so
layers are stored in runs, and only new runs are written. The head is one run, and each run of messages names the one
before it.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct, field, structs

from pxcache_core.costs.cache import CACHE_STATES, CacheState, Entries
from pxcache_core.costs.measured import equal_messages
from pxcache_core.prompt.layers import BlockFingerprint, Layers, static_length
from pxcache_core.prompt.memo import PrefixMemo
from pxcache_core.store.chain import digest
from pxcache_core.store.table import Table
from pxcache_core.store.view import LedgerView

_RUN = 16  # layers
_MOST_PARKED = 3


class Parked(Struct, frozen=True):
    """The cache entries that a conversation left under a model or settings that it has since changed."""

    client: Entries = {}
    sent: Entries = {}


class Branch(Struct, frozen=True):
    """The newest answered request on one line of a conversation, as the client sent it and as it went out."""

    key: bytes
    conversation: str
    event: str
    at: float
    model: str
    settings: dict[str, bytes]  # digests: a setting may hold prompt text
    client: list[BlockFingerprint]
    sent: list[BlockFingerprint]
    client_cache: CacheState = field(name="client_warmth")  # as it would be without pxcache
    sent_cache: CacheState = field(name="sent_warmth")
    reported: int | None = None  # its input tokens
    billing_line: bytes = b""
    tags: dict[str, bytes] = {}
    rewritten: bool = False  # whether any request of the conversation was
    epochs: int = 0
    counted: int | None = None  # the client's request up to its last marker, if the provider counted it
    context: int | None = None  # what the last of several passes left in the cache; an estimate if `reported` is None
    caller: bytes = b""  # a digest of the host and the credential
    parked: dict[bytes, Parked] = {}  # by `cache_key`
    renamed_tools: dict[str, str] = {}
    alike: int = 0  # how many openings in a row, up to its conversation's, repeated one another and had not gone on
    # The keys of the head's run and of the messages' runs. As stored, these name only the last run of each, and
    # `client` and `sent` hold only the layers that follow. Earlier releases stored one chain of runs for both.
    client_runs: list[bytes] = []
    sent_runs: list[bytes] = []

    @property
    def turns(self) -> int:
        """The `turn` of its event."""
        return self.client[-1].turn + 1 if self.client else 0

    def left_for(self, size: int) -> int | None:
        """Return the reported tokens that a request of this size should read, if it extends this one."""
        if self.reported and self.context is not None and self.context <= size:  # a client may drop search results
            return self.context
        return self.reported

    def parked_beside(self, key: bytes, now: float) -> dict[bytes, Parked]:
        """Return the live entries, this request's among them, that lie under another `cache_key` than `key`."""
        own = {cache_key(self.model, self.settings): Parked(self.client_cache.entries, self.sent_cache.entries)}
        live = [
            (other, parked)
            for other, parked in (self.parked | own).items()
            if other != key and CacheState(entries=parked.client).live(now)
        ]
        return dict(live[-_MOST_PARKED:])


def cache_key(model: str, settings: dict[str, bytes]) -> bytes:
    """Return a digest of what a cache entry depends on, beside the prompt."""
    return digest(model, *(name.encode() + value for name, value in sorted(settings.items())))[:8]


class LayerRun(Struct, frozen=True, array_like=True):
    previous: bytes
    layers: list[BlockFingerprint]


BRANCHES = Table(b"b", Branch)
RUNS = Table(b"l", LayerRun, immutable=True)  # by conversation and content


class BranchStore:
    """Reads and writes branches with all their layers. The conversation's `memo` has those that were last written."""

    def __init__(self, view: LedgerView, memo: PrefixMemo) -> None:
        self._view = view
        self._memo = memo
        self._last: Branch | None = memo.kept.get("branch")
        if self._last:
            view.expect(BRANCHES, self._last.key)

    def load(self, keys: Iterable[bytes]) -> list[Branch]:
        """Return those of the branches that the ledger has whole."""
        stored = self._view.get_many(BRANCHES, dict.fromkeys(keys))
        return list(filter(None, map(self._whole, stored.values())))

    def of_turn(self, turn_key: bytes) -> Branch | None:
        """Return the branch on which the request with this key lies, if it was answered."""
        state = self._view.get(CACHE_STATES, turn_key)
        stored = state and self._view.get(BRANCHES, state.branch)
        if not stored:
            return None
        return self._whole(stored)

    def records(self, branch: Branch, earlier: Branch | None) -> dict[bytes, Any]:
        """Return the records that store `branch`, given that those of `earlier` are there."""
        earlier = earlier or branch  # which has no runs yet
        runs: dict[bytes, LayerRun] = {}
        client = _split_into_runs(branch.conversation, branch.client, earlier.client, earlier.client_runs, runs)
        sent = _split_into_runs(branch.conversation, branch.sent, earlier.sent, earlier.sent_runs, runs)
        self._memo.kept["branch"] = structs.replace(branch, client_runs=client, sent_runs=sent)
        stored = structs.replace(
            branch,
            client=branch.client[static_length(branch.client) + (len(client) - 1) * _RUN :],
            sent=branch.sent[static_length(branch.sent) + (len(sent) - 1) * _RUN :],
            client_runs=[client[0], _last_of(client[1:])],
            sent_runs=[sent[0], _last_of(sent[1:])],
        )
        return RUNS.records(runs) | BRANCHES.record(branch.key, stored)

    def _whole(self, stored: Branch) -> Branch | None:
        last = self._last
        if last and (last.key, last.event, last.at) == (stored.key, stored.event, stored.at):
            return structs.replace(last, sent_cache=stored.sent_cache)  # a renewal may have changed that
        client = self._read_runs(stored.client_runs)
        sent = self._read_runs(stored.sent_runs)
        if client is None or sent is None:
            return None
        is_one_chain = len(stored.client_runs) < 2
        return structs.replace(
            stored,
            client=[*chain.from_iterable(client.values()), *stored.client],
            sent=[*chain.from_iterable(sent.values()), *stored.sent],
            client_runs=[] if is_one_chain else list(client),
            sent_runs=[] if is_one_chain else list(sent),
        )

    def _read_runs(self, ends: list[bytes]) -> dict[bytes, Layers] | None:
        """Return the runs that lead to these keys, in order and by key; None if one is lost."""
        runs = {}
        for key in reversed(ends):
            while key:
                run = self._view.get(RUNS, key)
                if run is None:
                    return None
                runs[key] = run.layers
                key = run.previous
        return dict(reversed(runs.items()))


def _split_into_runs(
    conversation: str, layers: Layers, earlier: Layers, earlier_keys: list[bytes], new_runs: dict[bytes, LayerRun]
) -> list[bytes]:
    """Return the keys of the head's run and of the full runs of messages. Add the new ones to `new_runs`."""

    def new_run(previous: bytes, start: int, stop: int) -> bytes:
        run = LayerRun(previous, list(layers[start:stop]))
        key = digest(conversation, msgspec.msgpack.encode(run))[:16]
        new_runs[key] = run
        return key

    head = static_length(layers)
    if earlier_keys and layers[:head] == earlier[: static_length(earlier)]:
        head_key = earlier_keys[0]
    else:
        head_key = new_run(b"", 0, head)
    keys = earlier_keys[1 : 1 + equal_messages(earlier, layers) // _RUN]
    for start in range(head + len(keys) * _RUN, len(layers) - _RUN + 1, _RUN):
        keys.append(new_run(_last_of(keys), start, start + _RUN))
    return [head_key, *keys]


def _last_of(runs: list[bytes]) -> bytes:
    return next(reversed(runs), b"")


def caller_of(view: LedgerView, key: bytes) -> bytes:
    """Return the `Request.caller` of a branch's newest request; empty if that is not known."""
    branch = view.get(BRANCHES, key)
    return branch.caller if branch else b""


def is_latest(view: LedgerView, key: bytes, event_id: str) -> bool:
    """Return whether a request is known to be still the newest of its branch."""
    branch = view.get(BRANCHES, key)
    return branch is not None and branch.event == event_id


def note_renewal(
    view: LedgerView, key: bytes, event_id: str, scope: bytes, turn_key: bytes, at: float, units: float
) -> float | None:
    """Store that a request's entry was renewed, and return when it expires; None if the conversation has gone on."""
    branch = view.get(BRANCHES, key)
    if branch is None or branch.event != event_id:
        return None
    cache = branch.sent_cache.renewed(at, units)
    renewed = BRANCHES.record(key, structs.replace(branch, sent_cache=cache))
    view.put(scope, renewed | CACHE_STATES.record(turn_key, cache))
    return cache.expires
