"""Notices that a client has given up a history, whose cache entry no request will then read.

The request that shows this does not extend that history, so lineage does not link the two. What it shows is kept in the
ledger, since another proxy may be the one that renews the history.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from pxcache_core.agents.compaction import asks_for_summary
from pxcache_core.diagnostics.branches import Relation
from pxcache_core.diagnostics.event import Event
from pxcache_core.formats import Purpose
from pxcache_core.pipeline.exchange import Exchange, Role
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.store.session import SHARED_SCOPE, Session, Table

_QUOTED_KINDS = (Kind.TEXT, Kind.REPLY, Kind.RESULT)
_LEAST_LINE_CHARS = 12
_LINE_END_CHARS = 40
_SAMPLED_BLOCKS = 12
_SAMPLED_CHARS = 1000  # of a block; agents shorten the results that they quote
_MOST_LINES = 4000  # of a summary request
_MOST_SUMMARIES = 8


class Summary(Struct, frozen=True):
    """A request for the summary of a conversation."""

    at: float
    session: str  # as in its event
    lines: frozenset[int]  # the hashes of its first lines


_SUMMARIES = Table(b"Q", list[Summary])  # the latest ones, by `Request.caller`
_REPLACED = Table(b"D", bool)  # by event id: a later request has rewritten that one's history


class History(NamedTuple):
    """What identifies the history of an idle conversation."""

    event: str  # the id of its last request's event
    at: float
    caller: bytes
    session: str
    lines: frozenset[int]  # the hash of one line from each of its first blocks

    @classmethod
    def of(cls, exchange: Exchange, event: Event) -> "History":
        lines: list[int] = []
        for block in islice(_quotable(exchange.prompt.blocks), _SAMPLED_BLOCKS):
            lines += _line_hashes(_longest_early_line(block.text))
        return cls(event.id, event.time, exchange.request.caller, event.session, frozenset(lines))


def is_compaction(exchange: Exchange) -> bool:
    """Return whether a request asks for the summary that is to replace a history."""
    if exchange.route.purpose is Purpose.COMPACT:
        return True
    return exchange.role is Role.TURN and asks_for_summary(exchange.prompt)


def may_end_a_history(exchange: Exchange, event: Event) -> bool:
    return event.outcome == "ok" and (event.relation is Relation.DIVERGES or is_compaction(exchange))


def note_ended(session: Session, exchange: Exchange, event: Event) -> None:
    """Store what an answered request shows of the history that it replaces."""
    if event.relation is Relation.DIVERGES:
        session.stage(exchange.match.chain.scope(), _REPLACED.record(event.compared_with.encode(), True))
    if is_compaction(exchange):
        hashes = (line for block in _quotable(exchange.prompt.blocks) for line in _line_hashes(block.text))
        summary = Summary(event.time, "" if event.subagent else event.session, frozenset(islice(hashes, _MOST_LINES)))
        caller = exchange.request.caller
        summaries = [*(session.get(_SUMMARIES, caller) or []), summary]
        session.stage(SHARED_SCOPE, _SUMMARIES.record(caller, summaries[-_MOST_SUMMARIES:]))
    session.flush()


def expect(session: Session, history: History) -> None:
    """Queue what `is_dead` reads, so that it joins another trip to the ledger."""
    session.expect(_REPLACED, history.event.encode())
    session.expect(_SUMMARIES, history.caller)


def is_dead(session: Session, history: History) -> bool:
    """Return whether a later request has rewritten this history, or has had it summarised."""
    if session.get(_REPLACED, history.event.encode()):
        return True
    summaries = session.get(_SUMMARIES, history.caller) or []
    return any(summary.at > history.at and _is_about(summary, history) for summary in summaries)


def _is_about(summary: Summary, history: History) -> bool:
    """Go by the client's session id if both have the same, and otherwise by whether the request quotes the history."""
    if summary.session and summary.session == history.session:
        return True
    return 2 * len(history.lines & summary.lines) > len(history.lines)


def _quotable(blocks: Iterable[Block]) -> Iterator[Block]:
    return (block for block in blocks if block.kind in _QUOTED_KINDS)


def _longest_early_line(text: str) -> str:
    lines = text[:_SAMPLED_CHARS].split("\n")
    if len(text) > _SAMPLED_CHARS:
        lines.pop()  # it is incomplete
    return max(lines, key=len, default="")


def _line_hashes(text: str) -> Iterator[int]:
    """Yield a hash of the end of each line. An agent that quotes a message puts the speaker's name in front of it."""
    for line in text.split("\n"):
        end = line.rpartition("]: ")[2].strip()[-_LINE_END_CHARS:]
        if len(end) >= _LEAST_LINE_CHARS:
            yield crc32(end.encode())
