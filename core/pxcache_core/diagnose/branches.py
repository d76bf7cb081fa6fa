"""Finds the earlier request to compare with, among all the conversations that pass through at once."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from msgspec import Struct

from pxcache_core.cache.model import Warmth
from pxcache_core.layers import Layer, prefix_hashes, shared_length, static_length
from pxcache_core.ledger.chain import digest
from pxcache_core.ledger.session import Session, Table

_SUMMARY = re.compile(
    r"continued from a previous conversation|summary of (?:the|our) (?:conversation|chat)|<state_snapshot>"
    r"|produced a summary of its thinking|conversation history before this point was compacted",
    re.IGNORECASE,
)
_SUMMARY_CHARS = 600
_LEAST_OVERLAP = 3
_NEWEST_ENDS = 4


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


class Ending(Struct, frozen=True):
    """A stored response: the request that it answered, and its own layers."""

    branch: bytes
    client_length: int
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


def holds_summary(texts: Sequence[str]) -> bool:
    return any(_SUMMARY.search(text, 0, _SUMMARY_CHARS) for text in texts)


class Anchors:
    """The keys under which a request can be found again."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self.layers, self._static = layers, static_length(layers)
        self.head = prefix_hashes(layers[: self._static])[-1]
        self.messages = layers[self._static :]
        self._prefixes = prefix_hashes(self.messages)

    def at(self, end: int) -> list[bytes]:
        """For a request with the first `end` messages: with its head, without, and by its last exchange alone."""
        last = prefix_hashes(self.messages[max(end - 2, 0) : end])[-1]
        return [digest(self.head, self._prefixes[end]), self._prefixes[end], digest(last)]

    def records(self, branch: bytes) -> dict[bytes, Any]:
        keys = [self.head, *self.at(len(self.messages))]
        return {name: value for key in keys for name, value in ANCHORS.record(key, branch).items()}


def find_kin(session: Session, anchors: Anchors, now: float, *, has_summary: bool) -> Kinship:
    messages = anchors.messages
    # Any earlier request ended on the user's side.
    ends = [at for at in range(len(messages), 0, -1) if messages[at - 1].role != "assistant"]
    best = None
    for batch in (ends[:_NEWEST_ENDS], ends[_NEWEST_ENDS:]):
        keys = [key for end in batch for key in anchors.at(end)]
        found = session.get_many(ANCHORS, keys)
        names = list(dict.fromkeys(found[key] for key in keys if key in found))[:_NEWEST_ENDS]
        if best := _closest(list(session.get_many(BRANCHES, names).values()), anchors):
            break
    if best and (relation := _relation(best, anchors, now)) is not Relation.NEW:
        return Kinship(relation, best, has_summary and len(anchors.layers) < len(best.client))
    if has_summary and (key := session.get(ANCHORS, anchors.head)) and (branch := session.get(BRANCHES, key)):
        return Kinship(Relation.DIVERGES, branch, summarised=True)
    return Kinship(Relation.NEW)


def _closest(branches: list[Branch], anchors: Anchors) -> Branch | None:
    ranked = []
    for branch in branches:
        theirs = branch.client[static_length(branch.client) :]
        shared = overlap = shared_length(theirs, anchors.messages)
        if shared < len(theirs):
            mine = {layer.identity for layer in anchors.messages}
            overlap = sum(layer.identity in mine for layer in theirs)
        if shared or overlap >= _LEAST_OVERLAP:
            whole = shared_length(branch.client, anchors.layers)
            ranked.append(((whole == len(branch.client), shared, overlap, whole, branch.at), branch))
    return max(ranked, key=lambda entry: entry[0])[1] if ranked else None


def _relation(branch: Branch, anchors: Anchors, now: float) -> Relation:
    layers, earlier = anchors.layers, branch.client
    shared = shared_length(earlier, layers)
    if shared == len(earlier):
        return Relation.RETRY if shared == len(layers) else Relation.EXTENDS
    if layers[-1].turn <= 0:
        # Two conversations may open with the same words. Only the same opening, sent again soon, is one conversation.
        theirs = earlier[static_length(earlier) :]
        same = len(theirs) == len(anchors.messages) == shared_length(theirs, anchors.messages)
        return Relation.DIVERGES if same and now <= branch.sent_warmth.expires else Relation.NEW
    return Relation.FORK if shared == len(layers) or layers[shared].turn == layers[-1].turn else Relation.DIVERGES
