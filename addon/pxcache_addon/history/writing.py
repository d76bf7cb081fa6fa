"""Stores events, and adds their figures to the sums in the same transaction."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import msgspec

from pxcache_addon.history import rows
from pxcache_addon.history.rows import DRAW, TOOLS, Part, Sums, key
from pxcache_addon.history.schema import EVERYONE, MAIN, PARTS, SPANS, Connection, Layout, marks, purged_scope, scope_of
from pxcache_addon.reporting.totals import Amount, real_miss
from pxcache_core.diagnostics.event import Event

_PERIOD_KEY = ("scope", "tag", "span", "start", "model", "part", "name")
_CONVERSATION_KEY = ("conversation", "tenant", "tags", "start", "part", "name")
_DAY_S = 86_400
_NOTE_TOOLS = """
    INSERT INTO history_tools AS held VALUES (?, ?, ?, ?) ON CONFLICT (name, tenant)
    DO UPDATE SET latest = excluded.latest, sent = excluded.sent WHERE held.latest < excluded.latest
"""


class _Request(NamedTuple):
    """The columns ahead of a request's part, name and figures."""

    id: str
    time: float
    tenant: str
    tags: str
    conversation: str
    model: str
    turn: int

    @classmethod
    def of(cls, event: Event) -> "_Request":
        tags = rows.tag_list(f"{name}={value}" for name, value in event.tags.items())
        names = key(event.conversation), key(event.model)
        return cls(key(event.id), event.time, key(event.tenant), tags, *names, event.turn % 2**31)


def take_turn(db: Connection) -> None:
    """Wait until no other transaction writes to the history. Writers then meet no conflict and no deadlock."""
    db.execute("UPDATE history_scopes SET revision = revision + 1 WHERE scope = ?", [EVERYONE])


def add(db: Connection, events: Sequence[Event]) -> int:
    """Store those of `events` that are new, and return their number."""
    take_turn(db)
    new = _new(db, events)
    draws = _Draws(db)
    parts = [(request, part) for request, event in new for part in (*rows.parts_of(event), *draws.of(request, event))]
    db.executemany(f"INSERT INTO history_events VALUES ({marks(11)})", [_event_row(*each) for each in new])
    _store(db, MAIN, [(request, part) for request, part in parts if not part[0]])
    _store(db, PARTS, [(request, part) for request, part in parts if part[0]])
    db.executemany(_NOTE_TOOLS, _tool_rows(new))
    return len(new)


def _store(db: Connection, layout: Layout, parts: Sequence[tuple[_Request, Part]]) -> None:
    db.executemany(
        f"INSERT INTO {layout.requests} VALUES ({marks(len(_Request._fields) + 2 + len(layout.figures))})",
        [(*request, part, name, *figures) for request, (part, name, figures) in parts],
    )
    _add_sums(db, layout.periods, _PERIOD_KEY, layout.figures, _by_period(parts))
    _add_sums(db, layout.conversations, _CONVERSATION_KEY, layout.figures, _by_conversation(parts))


def _add_sums(db: Connection, table: str, keys: Sequence[str], figures: Sequence[str], sums: Sums) -> None:
    db.executemany(
        f"""INSERT INTO {table} AS held VALUES ({marks(len(keys) + 2 + len(figures))})
        ON CONFLICT ({", ".join(keys)}) DO UPDATE SET
        earliest = CASE WHEN excluded.earliest < held.earliest THEN excluded.earliest ELSE held.earliest END,
        latest = CASE WHEN excluded.latest > held.latest THEN excluded.latest ELSE held.latest END,
        {", ".join(f"{column} = held.{column} + excluded.{column}" for column in figures)}""",
        [(*under, *values) for under, values in sums.items()],
    )


def _new(db: Connection, events: Sequence[Event]) -> list[tuple[_Request, Event]]:
    """Return the events that are neither stored already nor older than what was erased."""
    requests = [_Request.of(event) for event in events]
    ids = [request.id for request in requests]
    seen = set(db.execute(f"SELECT id, time FROM history_events WHERE id IN ({marks(len(ids))})", ids))
    since = dict(db.execute("SELECT scope, since FROM history_scopes").fetchall())
    new = []
    for request, event in zip(requests, events, strict=True):
        identity = request.id, request.time  # among a million events, two may well draw the same 40-bit id
        if identity not in seen and event.time >= max(since[EVERYONE], since.get(purged_scope(request.tenant), 0)):
            seen.add(identity)
            new.append((request, event))
    return new


def _event_row(request: _Request, event: Event) -> tuple[Any, ...]:
    miss = real_miss(event)
    lost = (str(miss.cause), miss.lost_usd or 0.0, float(miss.lost_tokens)) if miss else ("", 0.0, 0.0)
    listed = "shadow" if event.shadow else key(f"quota {event.host}") if event.quota else ""
    return *request[:5], key(event.session), listed, *lost, rows.encode(event)


def _tool_rows(new: Sequence[tuple[_Request, Event]]) -> list[tuple[str, str, float, str]]:
    latest: dict[tuple[str, str], tuple[float, dict[str, int]]] = {}
    for request, event in sorted(new, key=lambda each: each[0].time):
        if tools := event.tools:
            latest[request.tenant, rows.tools_key(tools.sent)] = request.time, tools.sent
            latest |= {(request.tenant, key(name)): (request.time, {}) for name in tools.called}
    return [(*under, at, msgspec.json.encode(sent).decode() if sent else "") for under, (at, sent) in latest.items()]


def _by_period(parts: Sequence[tuple[_Request, Part]]) -> Sums:
    shortest, sums = Sums(), Sums()
    for request, (part, name, figures) in parts:
        if part != DRAW:  # there are as many draws as conversations
            under = int(request.time // SPANS[-1] * SPANS[-1]), request.tenant, request.tags, request.model, part, name
            shortest.add(under, request.time, request.time, figures)
    for (start, tenant, tags, *rest), (earliest, latest, *figures) in shortest.items():
        listed = rows.tags_in(tags)
        for scope, tag, span in product((EVERYONE, scope_of(tenant)), ("", *listed, tags) if listed else [""], SPANS):
            sums.add((scope, tag, span, start - start % span, *rest), earliest, latest, figures)
    return sums


def _by_conversation(parts: Sequence[tuple[_Request, Part]]) -> Sums:
    sums = Sums()
    for request, (part, name, figures) in parts:
        if part != TOOLS:
            start = 0 if request.conversation else int(request.time // _DAY_S * _DAY_S)
            for tags in ("", request.tags) if request.tags != rows.NO_TAGS else [""]:
                under = request.conversation, request.tenant, tags, start, part, name
                sums.add(under, request.time, request.time, figures)
    return sums


class _Draws:
    """Finds a request's part in the holdout, which depends on the earlier requests of its conversation."""

    def __init__(self, db: Connection) -> None:
        self._db = db
        self._latest: dict[str, str] = {}  # each conversation's draw
        self._typed: set[tuple[str, int]] = set()

    def of(self, request: _Request, event: Event) -> Iterator[Part]:
        """Yield the part of a billed turn in either group, or of a renewal that pxcache sent for one."""
        if (bill := event.bill) is None:
            return
        usd, output = bill.billed_usd, event.usage.output or 0
        if holdout := event.holdout:
            draw = self._latest[request.conversation] = key(f"{holdout.group} {holdout.draw}")
            typed = holdout.typed and self._is_first_try(request)
            yield (
                DRAW,
                draw,
                rows.part_figures(Amount.of(output, usd), bill.billed_units, typed, holdout.repeated_results),
            )
        elif event.kind == "keep_alive" and (draw := self._draw_of(request)):
            yield DRAW, draw, rows.part_figures(Amount(0, output, usd, usd is None), bill.billed_units)

    def _is_first_try(self, request: _Request) -> bool:
        turn = request.conversation, request.turn
        is_first = turn not in self._typed and not self._stored(
            request, "AND turn = ? AND typed_turns > 0", request.turn
        )
        self._typed.add(turn)
        return is_first

    def _draw_of(self, request: _Request) -> str:
        return self._latest.get(request.conversation) or self._stored(request, "")

    def _stored(self, request: _Request, condition: str, *parameters: Any) -> str:
        """Return the draw of the conversation's latest stored request that meets a condition, or nothing."""
        found = self._db.execute(
            f"""SELECT name FROM {PARTS.requests} WHERE conversation = ? AND tenant = ? AND part = ? {condition}
            ORDER BY time DESC LIMIT 1""",
            [request.conversation, request.tenant, DRAW, *parameters],
        )
        return next((name for (name,) in found.fetchall()), "")
