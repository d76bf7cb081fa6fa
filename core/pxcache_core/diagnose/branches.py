"""Finds the earlier request to compare with, among all the conversations that pass through at once."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256
from typing import Any

from msgspec import Struct

from pxcache_core.cache.model import Warmth
from pxcache_core.layers import Layer, fingerprints, messages_of, same_layers, shared_length, static_length
from pxcache_core.ledger.session import Session, Table

_LEAST_OVERLAP = 2
_MOST_CANDIDATES = 4


class Relation(StrEnum):
    NEW = "new"
    EXTENDS = "extends"
    RETRY = "retry"
    FORK = "fork"
    DIVERGES = "diverges"
    CONTINUES = "continues"  # a stored response


class Branch(Struct, frozen=True):
    """The newest answered request on one line of a conversation."""

    key: bytes
    conversation: str
    event: str
    at: float
    model: str
    settings: dict[str, bytes]  # digests: a setting may hold prompt text
    client: list[Layer]
    sent: list[Layer]
    client_warmth: Warmth
    sent_warmth: Warmth
    reported: int | None  # its input tokens
    billing_line: bytes
    tags: dict[str, bytes]
    rewritten: bool  # whether any request of the conversation was
    epochs: int = 0
    counted: int | None = None  # the client's request up to its last marker, if the provider counted it


class Ending(Struct, frozen=True):
    """A stored response: the request that it answered, and its own layers."""

    branch: bytes
    client_length: int  # in layers that the provider holds
    sent_length: int
    reply: list[Layer]


BRANCHES = Table(b"b", Branch, mutable=True)
ANCHORS = Table(b"a", bytes, mutable=True)  # something that a later request would share -> the branch
ENDINGS = Table(b"z", Ending, mutable=True)  # by response id


@dataclass(frozen=True)
class Kinship:
    relation: Relation
    branch: Branch | None = None
    summarised: bool = False


class Anchors:
    """The keys under which a request can be found again."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        static = static_length(layers)
        self.layers, self.messages = layers, layers[static:]
        self.head = _key(b"head", *fingerprints(layers[:static]))
        self._fingerprints = fingerprints(self.messages)
        self._shared: dict[str, tuple[int, int]] = {}
        # The lengths at which a request may have ended, longest first: it would have done so on the user's side.
        self.ends = [at for at, layer in enumerate(self.messages, 1) if layer.role != "assistant"][::-1]

    def at(self, ends: Sequence[int]) -> Iterator[tuple[bytes, bytes, bytes]]:
        """For a request of each length, shortest first: with its head, without, and by its last exchange alone."""
        so_far, start = sha256(b"messages"), 0
        for end in sorted(ends):
            so_far.update(b"".join(self._fingerprints[start:end]))
            messages, start = so_far.digest(), end
            yield _key(self.head, messages), messages, _key(b"last", *self._fingerprints[max(end - 2, 0) : end])

    def shared_with(self, branch: Branch) -> tuple[int, int]:
        """How many layers open both requests, and how many open the messages of both."""
        if branch.event not in self._shared:
            theirs, whole = static_length(branch.client), shared_length(branch.client, self.layers)
            same_head = whole >= theirs == len(self.layers) - len(self.messages)
            messages = whole - theirs if same_head else shared_length(branch.client[theirs:], self.messages)
            self._shared[branch.event] = whole, messages
        return self._shared[branch.event]

    def records(self, branch: bytes) -> dict[bytes, Any]:
        keys = [self.head, *next(self.at(self.ends[:1]), ())]
        return {name: value for key in keys for name, value in ANCHORS.record(key, branch).items()}


def _key(*parts: bytes) -> bytes:
    return sha256(b"".join(parts)).digest()


def find_kin(
    session: Session, anchors: Anchors, now: float, summary: bytes | None, same_agent: Callable[[Branch], bool]
) -> Kinship:
    """`summary` is the digest of a message that stands for a compacted history."""
    newest = anchors.messages[-1].turn
    recent = bisect_left(anchors.ends, True, key=lambda end: anchors.messages[end - 1].turn < newest - 1)
    for ends in (anchors.ends[:recent], anchors.ends[recent:]):
        if best := _closest(_candidates(session, anchors, ends), anchors):
            if _was_summarised(best, anchors, summary):
                return Kinship(Relation.DIVERGES, best, summarised=True)
            relation = _relation(best, anchors)
            # Two conversations may open with the same words. Only one agent's opening, sent again soon, is the same.
            if newest > 0 or relation is not Relation.DIVERGES or _reopens(best, anchors, now, same_agent):
                return Kinship(relation, best)
            break
    key = session.get(ANCHORS, anchors.head) if summary else None
    if key and (branch := session.get(BRANCHES, key)) and _was_summarised(branch, anchors, summary):
        return Kinship(Relation.DIVERGES, branch, summarised=True)
    return Kinship(Relation.NEW)


def _candidates(session: Session, anchors: Anchors, ends: list[int]) -> list[Branch]:
    """A few for each kind of anchor, so that chance matches of one kind crowd out none of another."""
    by_kind = list(zip(*reversed([*anchors.at(ends)]), strict=True))
    found = session.get_many(ANCHORS, (key for kind in by_kind for key in kind))
    names = (list(dict.fromkeys(found[key] for key in kind if key in found))[:_MOST_CANDIDATES] for kind in by_kind)
    return list(session.get_many(BRANCHES, dict.fromkeys(name for kind in names for name in kind)).values())


def _closest(branches: list[Branch], anchors: Anchors) -> Branch | None:
    ranked = []
    for branch in branches:
        theirs = messages_of(branch.client)
        whole, shared = anchors.shared_with(branch)
        overlap = shared
        if shared < len(theirs):
            mine, others = ({layer.identity for layer in layers} for layers in (anchors.messages, theirs))
            overlap = len(mine & others)
            if not shared and overlap < max(_LEAST_OVERLAP, min(len(mine), len(others)) / 2):
                continue
        ranked.append(((whole == len(branch.client), shared, overlap, whole, branch.at), branch))
    return max(ranked, key=lambda entry: entry[0])[1] if ranked else None


def _was_summarised(branch: Branch, anchors: Anchors, summary: bytes | None) -> bool:
    if summary is None or any(layer.digest == summary for layer in branch.client):
        return False
    return len(anchors.messages) < len(messages_of(branch.client))


def _reopens(branch: Branch, anchors: Anchors, now: float, same_agent: Callable[[Branch], bool]) -> bool:
    soon = now <= branch.sent_warmth.expires
    return soon and same_layers(messages_of(branch.client), anchors.messages) and same_agent(branch)


def _relation(branch: Branch, anchors: Anchors) -> Relation:
    layers, earlier = anchors.layers, branch.client
    shared, _ = anchors.shared_with(branch)
    if shared == len(earlier):
        return Relation.RETRY if shared == len(layers) else Relation.EXTENDS
    if layers[-1].turn <= 0:
        return Relation.DIVERGES
    completes_prefill = all(layer.role == "assistant" for layer in earlier[shared:])
    forks = shared == len(layers) or layers[shared].turn == layers[-1].turn or completes_prefill
    return Relation.FORK if forks else Relation.DIVERGES
