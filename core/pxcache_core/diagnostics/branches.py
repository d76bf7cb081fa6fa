"""Finds the earlier request to compare with, among all the conversations that pass through at once."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from hashlib import sha256
from typing import Any

from pxcache_core.diagnostics import reminders
from pxcache_core.diagnostics.branch_store import ANCHORS, Branch, load_branches
from pxcache_core.prompt.layers import (
    BlockFingerprint,
    fingerprints,
    messages_of,
    same_layers,
    shared_length,
    static_length,
)
from pxcache_core.store.session import Session

_LEAST_OVERLAP = 2
_MOST_CANDIDATES = 4
_MOST_ADDED_TURNS = 6


class Relation(StrEnum):
    NEW = "new"
    EXTENDS = "extends"
    RETRY = "retry"
    FORK = "fork"
    DIVERGES = "diverges"
    CONTINUES = "continues"  # a stored response


@dataclass(frozen=True)
class ParentMatch:
    relation: Relation
    branch: Branch | None = None
    summarised: bool = False


class Anchors:
    """The keys under which a request can be found again."""

    def __init__(self, layers: Sequence[BlockFingerprint], credential: str = "", first_line: str = "") -> None:
        """`first_line` is that of the first message."""
        static = static_length(layers)
        self._credential, self._first_line = credential.encode(), first_line.encode()
        self.layers, self.messages = layers, layers[static:]
        self.head = _key(b"head", *fingerprints(layers[:static]))
        self._fingerprints = fingerprints(self.messages)
        self._shared: dict[str, tuple[int, int]] = {}
        # The lengths at which a request may have ended, longest first: it would have done so on the user's side.
        self.ends = [at for at, layer in enumerate(self.messages, 1) if layer.role != "assistant"][::-1]

    def at(self, ends: Sequence[int]) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Yield three keys for a request of each length: with its head, without, and of its last exchange alone."""
        so_far, start = sha256(b"messages"), 0
        for end in sorted(ends):
            so_far.update(b"".join(self._fingerprints[start:end]))
            messages, start = so_far.digest(), end
            yield _key(self.head, messages), messages, _key(b"last", *self._fingerprints[max(end - 2, 0) : end])

    def ahead_of_reminder(self, turn: int) -> list[bytes]:
        """Return keys for a request that ended in this turn, which leave out the text that it may have ended with."""
        if turn == 0:
            return [_key(b"opens", self._credential, start) for start in (self._fingerprints[0], self._first_line)]
        replies = (at for at in reversed(range(len(self.messages))) if self.messages[at].role == "assistant")
        end = next((at + 1 for at in replies if self.messages[at].turn <= turn), 0)
        return [_key(b"reminds", self._credential, *self._fingerprints[max(end - 2, 0) : end])]

    def shared_with(self, branch: Branch) -> tuple[int, int]:
        """Return how many layers open both requests, and how many open the messages of both."""
        if branch.event not in self._shared:
            theirs, whole = static_length(branch.client), shared_length(branch.client, self.layers)
            same_head = whole >= theirs == len(self.layers) - len(self.messages)
            messages = whole - theirs if same_head else shared_length(branch.client[theirs:], self.messages)
            self._shared[branch.event] = whole, messages
        return self._shared[branch.event]

    def records(self, branch: bytes) -> dict[bytes, Any]:
        keys = [self.head, *next(self.at(self.ends[:1]), ())]
        if self.messages and self.messages[-1].kind in reminders.KINDS:
            keys += self.ahead_of_reminder(self.messages[-1].turn)
        return {name: value for key in keys for name, value in ANCHORS.record(key, branch).items()}


def _key(*parts: bytes) -> bytes:
    return sha256(b"".join(parts)).digest()


def find_match(
    session: Session, anchors: Anchors, now: float, summary: bytes | None, same_agent: Callable[[Branch], bool]
) -> ParentMatch:
    """Return the closest earlier request, however loose the match. `summary` digests a compacted history's message."""
    newest = anchors.messages[-1].turn
    recent = bisect_left(anchors.ends, True, key=lambda end: anchors.messages[end - 1].turn < newest - 1)
    searches: list[Callable[[], list[Branch]]] = [
        lambda: [*_candidates(session, anchors, anchors.ends[:recent]), *_reminded(session, anchors)],
        lambda: _candidates(session, anchors, anchors.ends[recent:]),
        lambda: _rearranged(session, anchors),
    ]
    for search in searches:
        if best := _closest(search(), anchors):
            if _was_summarised(best, anchors, summary):
                return ParentMatch(Relation.DIVERGES, best, summarised=True)
            relation = _relation(best, anchors)
            # Two conversations may open with the same words. Only one agent's opening, sent again soon, is the same.
            if newest > 0 or relation is not Relation.DIVERGES or _reopens(best, anchors, now, same_agent):
                return ParentMatch(relation, best)
            break
    key = session.get(ANCHORS, anchors.head) if summary else None
    for branch in load_branches(session, [key] if key else []):
        if _was_summarised(branch, anchors, summary):
            return ParentMatch(Relation.DIVERGES, branch, summarised=True)
    return ParentMatch(Relation.NEW)


def _candidates(session: Session, anchors: Anchors, ends: list[int]) -> list[Branch]:
    """Return a few branches for each kind of anchor, so that chance matches of one kind crowd out none of another."""
    by_kind = list(zip(*reversed([*anchors.at(ends)]), strict=True))
    found = session.get_many(ANCHORS, (key for kind in by_kind for key in kind))
    names = (list(dict.fromkeys(found[key] for key in kind if key in found))[:_MOST_CANDIDATES] for kind in by_kind)
    return load_branches(session, dict.fromkeys(name for kind in names for name in kind))


def _reminded(session: Session, anchors: Anchors) -> list[Branch]:
    """Return requests of the turn before that ended with a reminder, and so at no place that this request has."""
    turn = anchors.messages[-1].turn - 1
    names = session.get_many(ANCHORS, anchors.ahead_of_reminder(turn) if turn >= 0 else [])
    found = load_branches(session, names.values())
    # Many conversations open alike, so an opening must fit exactly.
    return [branch for branch in found if turn or reminders.lost_tail(messages_of(branch.client), anchors.messages)]


def _rearranged(session: Session, anchors: Anchors) -> list[Branch]:
    """Return requests with a reminder whose last reply now stands elsewhere, as it does after Aider edits a file."""
    newest = anchors.messages[-1].turn
    turns = range(max(newest - _MOST_ADDED_TURNS, 1), newest - 1)
    names = session.get_many(ANCHORS, (key for turn in turns for key in anchors.ahead_of_reminder(turn)))
    found = load_branches(session, names.values())
    # A reply in the part that both begin with may be an example, which many conversations have.
    return [one for one in found if anchors.shared_with(one)[1] < len(messages_of(one.client)) - 2]


def _closest(branches: list[Branch], anchors: Anchors) -> Branch | None:
    ranked = []
    for branch in branches:
        theirs = messages_of(branch.client)
        whole, shared = anchors.shared_with(branch)
        overlap = shared
        if shared < len(theirs) and not reminders.lost_tail(theirs, anchors.messages):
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
    if layers[-1].turn <= 0 or reminders.lost_tail(messages_of(earlier), anchors.messages):
        return Relation.DIVERGES
    completes_prefill = all(layer.role == "assistant" for layer in earlier[shared:])
    forks = shared == len(layers) or layers[shared].turn == layers[-1].turn or completes_prefill
    return Relation.FORK if forks else Relation.DIVERGES
