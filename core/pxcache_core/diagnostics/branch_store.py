"""What the ledger keeps of answered requests, to compare later ones with.

A request repeats nearly all of the one before it, so its layers are stored in runs, and only new runs are written.
"""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import msgspec
from msgspec import Struct, structs

from pxcache_core.costs.cache import CACHE_STATES, CacheState
from pxcache_core.prompt.layers import BlockFingerprint
from pxcache_core.prompt.memo import common_length
from pxcache_core.store.chain import digest
from pxcache_core.store.session import Session, Table

_RUN = 16
_MOST_PARKED = 3


class Parked(Struct, frozen=True):
    """The cache entries that a conversation left under a model or settings that it has since changed."""

    client: dict[bytes, tuple[float, int]] = {}
    sent: dict[bytes, tuple[float, int]] = {}


class Branch(Struct, frozen=True):
    """The newest answered request on one line of a conversation."""

    key: bytes
    conversation: str
    event: str
    at: float
    model: str
    settings: dict[str, bytes]  # digests: a setting may hold prompt text
    client: list[BlockFingerprint]
    sent: list[BlockFingerprint]
    client_warmth: CacheState
    sent_warmth: CacheState
    reported: int | None  # its input tokens
    billing_line: bytes
    tags: dict[str, bytes]
    rewritten: bool  # whether any request of the conversation was
    epochs: int = 0
    counted: int | None = None  # the client's request up to its last marker, if the provider counted it
    context: int | None = None  # what the last of several passes left in the cache; an estimate if `reported` is None
    caller: bytes = b""  # a digest of the host and the credential
    parked: dict[bytes, Parked] = {}  # by `cache_key`
    renamed_tools: dict[str, str] = {}
    # As stored, these name only the last run, and `client` and `sent` hold only the layers that follow it.
    client_runs: list[bytes] = []
    sent_runs: list[bytes] = []

    def left_for(self, size: int) -> int | None:
        """Return the reported tokens that a request of this size should read, if it extends this one."""
        is_kept = (
            self.reported and self.context is not None and self.context <= size
        )  # a client may drop search results
        return self.context if is_kept else self.reported

    def parked_beside(self, key: bytes, now: float) -> dict[bytes, Parked]:
        """Return the live entries, this request's among them, that lie under another `cache_key` than `key`."""
        own = {cache_key(self.model, self.settings): Parked(self.client_warmth.entries, self.sent_warmth.entries)}
        others = (item for item in (self.parked | own).items() if item[0] != key)
        return dict([(at, one) for at, one in others if CacheState(entries=one.client).live(now)][-_MOST_PARKED:])


def cache_key(model: str, settings: dict[str, bytes]) -> bytes:
    """Return a digest of what a cache entry depends on, beside the prompt."""
    return digest(model, *(name.encode() + value for name, value in sorted(settings.items())))[:8]


class Run(Struct, frozen=True, array_like=True):
    previous: bytes
    layers: list[BlockFingerprint]


class StoredResponse(Struct, frozen=True):
    """A response that the provider keeps for later requests: the request that it answered, and its own layers."""

    branch: bytes
    client_length: int  # in layers that the provider holds
    sent_length: int
    reply: list[BlockFingerprint]


BRANCHES = Table(b"b", Branch)
ANCHORS = Table(b"a", bytes)  # something that a later request would share -> the branch
STORED_RESPONSES = Table(b"z", StoredResponse)  # by response id
RUNS = Table(b"l", Run, immutable=True)  # by conversation and content


def caller_of(session: Session, key: bytes) -> bytes:
    """Return the `Request.caller` of a branch's newest request; empty if that is not known."""
    branch = session.get(BRANCHES, key)
    return branch.caller if branch else b""


def is_latest(view: Session, key: bytes, event_id: str) -> bool:
    """Return whether a request is known to be still the newest of its branch."""
    branch = view.get(BRANCHES, key)
    return branch is not None and branch.event == event_id


def note_renewal(
    view: Session, key: bytes, event_id: str, scope: bytes, turn_key: bytes, at: float, units: float
) -> float | None:
    """Store that a request's entry was renewed, and return when it expires; None if the conversation has gone on."""
    branch = view.get(BRANCHES, key)
    if branch is None or branch.event != event_id:
        return None
    cache = branch.sent_warmth.renewed(at, units)
    renewed = BRANCHES.record(key, structs.replace(branch, sent_warmth=cache))
    view.put(scope, renewed | CACHE_STATES.record(turn_key, cache))
    return cache.expires


def load_branches(session: Session, keys: Iterable[bytes]) -> list[Branch]:
    """Return the branches that are there, with all their layers."""
    whole = []
    for branch in session.get_many(BRANCHES, keys).values():
        client, sent = _runs_up_to(session, branch.client_runs), _runs_up_to(session, branch.sent_runs)
        if client is not None and sent is not None:
            layers = {
                "client": [*chain.from_iterable(client.values()), *branch.client],
                "sent": [*chain.from_iterable(sent.values()), *branch.sent],
            }
            whole.append(structs.replace(branch, client_runs=list(client), sent_runs=list(sent), **layers))
    return whole


def _runs_up_to(session: Session, last: list[bytes]) -> dict[bytes, list[BlockFingerprint]] | None:
    """Return the runs that lead to the last of these keys, oldest first; None if one is lost."""
    runs, key = [], last[-1] if last else b""
    while key:
        if (run := session.get(RUNS, key)) is None:
            return None
        runs.append((key, run.layers))
        key = run.previous
    return dict(reversed(runs))


def branch_records(branch: Branch, earlier: Branch | None) -> dict[bytes, Any]:
    """Return the records that store `branch`, given that those of `earlier` are there."""
    runs: dict[bytes, Run] = {}

    def keys_of(layers: list[BlockFingerprint], before: list[BlockFingerprint], known: list[bytes]) -> list[bytes]:
        keys = known[: common_length(before, layers) // _RUN]
        for at in range(len(keys) * _RUN, len(layers) - _RUN + 1, _RUN):
            run = Run(keys[-1] if keys else b"", layers[at : at + _RUN])
            keys.append(digest(branch.conversation, msgspec.msgpack.encode(run))[:16])
            runs[keys[-1]] = run
        return keys

    client = keys_of(branch.client, earlier.client, earlier.client_runs) if earlier else keys_of(branch.client, [], [])
    sent = keys_of(branch.sent, earlier.sent, earlier.sent_runs) if earlier else keys_of(branch.sent, [], [])
    for key in chain(earlier.client_runs, earlier.sent_runs) if earlier and runs else ():
        runs.pop(key, None)
    rest = {"client": branch.client[len(client) * _RUN :], "sent": branch.sent[len(sent) * _RUN :]}
    stored = structs.replace(branch, client_runs=client[-1:], sent_runs=sent[-1:], **rest)
    return RUNS.records(runs) | BRANCHES.record(branch.key, stored)
