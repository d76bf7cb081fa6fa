"""Notices that a client has abandoned a history, whose cache entry is then not worth renewing.

A client abandons a history when it rewrites it, or has it summarised. The match names the request whose history was
rewritten. A request for a summary often has no match, since agents quote the history in one new message. Both are
noted in the ledger, because another proxy may be the one that renews the history.
"""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple
from zlib import crc32

from msgspec import Struct

from pxcache_core.agents.tasks import asks_for_summary
from pxcache_core.conversation.exchange import Exchange, Role
from pxcache_core.diagnostics.event import Event, Relation
from pxcache_core.formats import Purpose
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.store.table import SHARED_SCOPE, Table
from pxcache_core.store.view import LedgerView

_QUOTED_KINDS = (Kind.TEXT, Kind.REPLY, Kind.RESULT)
_LEAST_LINE_CHARS = 12
_LINE_END_CHARS = 40
_SAMPLED_BLOCKS = 12
_SAMPLED_CHARS = 1000  # of a block; agents shorten the results that they quote
_MOST_LINES = 4000  # of a summary request
_MOST_SUMMARIES = 8


class SummaryRequest(Struct, frozen=True):
    """A request for the summary of a conversation."""

    at: float
    session: str  # as in its event
    lines: frozenset[int]  # the hashes of its first lines


_SUMMARIES = Table(b"Q", list[SummaryRequest])  # the latest ones, by `Request.caller`
_REWRITTEN = Table(b"D", bool)  # by event id: a later request has rewritten that one's history


class IdleHistory(NamedTuple):
    """What identifies the history of an idle conversation."""

    event: str  # the id of its last request's event
    at: float
    caller: bytes
    session: str
    lines: frozenset[int]  # the hash of one line from each of its first blocks

    @classmethod
    def of(cls, exchange: Exchange, event: Event) -> "IdleHistory":
        lines: list[int] = []
        for block in islice(_quotable(exchange.prompt.blocks), _SAMPLED_BLOCKS):
            lines += _line_hashes(_longest_early_line(block.text))
        return cls(event.id, event.time, exchange.request.caller, event.session, frozenset(lines))


def is_compaction(exchange: Exchange) -> bool:
    """Return whether a request asks for the summary that is to replace a history."""
    if exchange.route.purpose is Purpose.COMPACT:
        return True
    return exchange.role is Role.TURN and asks_for_summary(exchange.prompt)


def note_abandoned(view: LedgerView, exchange: Exchange, event: Event) -> None:
    """Store which history a request replaces, if it replaces one. For most requests this does nothing."""
    if event.relation is Relation.DIVERGES:
        view.stage(exchange.match.chain.scope(), _REWRITTEN.record(event.compared_with.encode(), True))
    if event.outcome == "ok" and is_compaction(exchange):
        hashes = (line for block in _quotable(exchange.prompt.blocks) for line in _line_hashes(block.text))
        session = "" if event.subagent else event.session  # A sub-agent shares the session id of its parent.
        summary = SummaryRequest(event.time, session, frozenset(islice(hashes, _MOST_LINES)))
        caller = exchange.request.caller
        summaries = [*(view.get(_SUMMARIES, caller) or []), summary]
        view.stage(SHARED_SCOPE, _SUMMARIES.record(caller, summaries[-_MOST_SUMMARIES:]))
    view.flush()


def is_abandoned(view: LedgerView, history: IdleHistory) -> bool:
    """Return whether a later request has rewritten this history, or has had it summarised."""
    if view.get(_REWRITTEN, history.event.encode()):
        return True
    summaries = view.get(_SUMMARIES, history.caller) or []
    return any(summary.at > history.at and _is_about(summary, history) for summary in summaries)


def _is_about(summary: SummaryRequest, history: IdleHistory) -> bool:
    """Return whether a request for a summary has the history's session id, or quotes most of its sampled lines."""
    if summary.session and summary.session == history.session:
        return True
    return 2 * len(history.lines & summary.lines) > len(history.lines)


def _quotable(blocks: Iterable[Block]) -> Iterator[Block]:
    return (block for block in blocks if block.kind in _QUOTED_KINDS)


def _longest_early_line(text: str) -> str:
    lines = text[:_SAMPLED_CHARS].split("\n")
    if len(text) > _SAMPLED_CHARS:
        lines.pop()  # The last line is incomplete.
    return max(lines, key=len, default="")


def _line_hashes(text: str) -> Iterator[int]:
    """Yield a hash of the end of each line. An agent that quotes a message puts the speaker's name in front of it."""
    for line in text.split("\n"):
        end = line.rpartition("]: ")[2].strip()[-_LINE_END_CHARS:]
        if len(end) >= _LEAST_LINE_CHARS:
            yield crc32(end.encode())
