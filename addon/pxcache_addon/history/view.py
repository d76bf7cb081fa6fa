"""The questions that the report and the page ask of the history."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, datetime, time
from functools import cached_property
from itertools import islice
from typing import Any

import msgspec

from pxcache_addon.history import rows, sums
from pxcache_addon.history.rows import DRAW, key
from pxcache_addon.history.schema import EVERYONE, MAIN, MILLI, NANO, PARTS, Connection
from pxcache_addon.history.selection import Selection
from pxcache_addon.history.sums import Sql, sql
from pxcache_addon.reporting.holdout import Draw, HoldoutReport
from pxcache_addon.reporting.shadow import ShadowReport
from pxcache_addon.reporting.totals import Amount, Totals
from pxcache_addon.reporting.unused_tools import ToolSet, Unused, unused_tools
from pxcache_core.diagnostics.event import Event, Shadow
from pxcache_core.prompt.usage import Quota

GROUPINGS = ("conversation", "model", "day", "tenant", "tag")

_END_OF_TIME = 86_400.0 * 30 * 40_000  # later than any event, and the end of a period
_MOST_NAMED = 10_000  # conversations in one statement
_MOST_SUMMED_APART = 100  # tags, each by a query of its own
_LATEST_EVENTS = 24  # a conversation's latest turn is among so many, even after a pause full of renewals
_IN_A_CONVERSATION = sql("c.conversation <> ''")

# Orders of conversations: each aggregate and its operand, highest first.
_Order = tuple[tuple[str, str], ...]
_NEWEST = (("max", "latest"),)
_DEAREST = tuple(("sum", f"billed_reported_{unit} + billed_estimated_{unit}") for unit in ("usd", "tokens"))


@dataclass(frozen=True)
class Conversation:
    """The one whose id is empty holds the requests that belong to none."""

    id: str
    tenant: str
    model: str  # of its latest turn
    totals: Totals


class _Check(msgspec.Struct):
    """The one field of an event that the shadow check's report needs."""

    shadow: Shadow


_decode_check = msgspec.json.Decoder(_Check).decode


class View:
    """The selected requests in one state of the history."""

    def __init__(self, db: Connection, selection: Selection) -> None:
        self._db = db
        kept = db.execute("SELECT since, revision FROM history_scopes WHERE scope = ?", [EVERYONE]).fetchone()
        self.revision: int = kept[1]  # grows with every change, by any proxy
        since, until = (min(max(end, kept[0]), _END_OF_TIME) for end in (selection.since, selection.until))
        self._selection = replace(selection, since=since, until=until)
        self._where = sums.matching(self._selection)
        self._filter = sums.matching(self._selection, "time + 0")

    def total(self) -> Totals:
        return self._total(self._selection)

    def groups(self, by: str, limit: int | None = None, name: str | None = None) -> dict[str, Totals]:
        """Return totals by one of `GROUPINGS`: local days newest first, and others dearest first.

        A request counts under each of its tags, as name=value. `name` keeps to the tags that have it.
        """
        if by == "tag":
            return self._by_tag(self._tags(name)[:limit])
        if by == "day":
            return dict(islice(self._days(), limit))
        if by == "conversation":
            found = self._conversations(limit, _DEAREST)
        else:
            found = sums.by_period(self._db, self._selection, by)
        return dict(sorted(sorted(found.items()), key=lambda group: group[1].billed.rank, reverse=True)[:limit])

    def count_tags(self, name: str | None = None) -> int:
        """Return how many different tags there are, or how many values the tag `name` has."""
        return len(self._tags(name))

    def conversations(self, limit: int, offset: int = 0) -> list[Conversation]:
        """Return conversations by their latest request, newest first."""
        found = self._conversations(offset + limit, _NEWEST)
        newest = sorted(sorted(found.items()), key=lambda talk: talk[1].last or 0, reverse=True)
        return [self._described(*talk) for talk in newest[offset : offset + limit]]

    def count_conversations(self) -> int:
        """Return how many conversations there are, with the requests that belong to none as one."""
        source = sums.conversation_rows(MAIN, self._selection, sql("1 = 1"), ())
        return int(self._run("SELECT count(DISTINCT conversation) FROM ({}) AS found", source)[0][0])

    def misses(self, limit: int, offset: int = 0, cause: str | None = None) -> list[Event]:
        """Return the events that had a miss, dearest first. An epoch is no miss."""
        among = sql("cause <> ''") if cause is None else sql("cause <> '' AND cause = ?", key(cause))
        return self._events(among & self._filter, "lost_usd DESC, lost_tokens DESC, time, id", limit, offset)

    def events(self, limit: int, offset: int = 0, *, newest_first: bool = True) -> list[Event]:
        return self._events(self._where, "time DESC, id DESC" if newest_first else "time, id", limit, offset)

    def count_events(self, before: Event | None = None) -> int:
        """Return how many events there are, or how many come `before` one: its position, oldest first."""
        where = self._where & sql("(time, id) < (?, ?)", before.time, key(before.id)) if before else self._where
        return int(self._run("SELECT count(*) FROM history_events WHERE {}", where)[0][0])

    def event(self, event_id: str) -> Event | None:
        return next(iter(self._events(sql("id = ?", key(event_id)) & self._filter, "id DESC, time DESC", 1)), None)

    def newest_event(self, start_of_id: str = "") -> Event | None:
        """Return the newest event whose id starts so."""
        start = key(start_of_id)
        where = sql("id >= ? AND id <= ?", start, start + chr(sys.maxunicode)) & self._filter if start else self._where
        return next(iter(self._events(where, "time DESC, id DESC", 1)), None)

    def holdout(self) -> HoldoutReport:
        columns = "typed_turns", "unpriced", "usd", "units", "tokens", "requests", "rereads"
        source = sums.conversation_rows(PARTS, self._selection, sql(f"c.part = '{DRAW}'"), ("name", *columns))
        summed = ", ".join(f"sum({column})" for column in columns)
        found = self._run(f"SELECT name, {summed} FROM ({{}}) AS found GROUP BY name", source)
        return HoldoutReport(
            [
                Draw(name.partition(" ")[0], typed, unpriced, usd / NANO, units / MILLI, *counts)
                for name, typed, unpriced, usd, units, *counts in found
            ]
        )

    def shadow(self) -> ShadowReport:
        report, checks = ShadowReport(), sql("listed <> '' AND listed = 'shadow'") & self._where
        for conversation, event in self._run("SELECT conversation, event FROM history_events WHERE {}", checks):
            report.add(conversation, _decode_check(event).shadow)
        return report

    def quotas(self) -> dict[str, list[Quota]]:
        """Return the subscription quotas that each host reported last."""
        found, listed = {}, ""
        following = "SELECT min(listed) FROM history_events WHERE listed <> '' AND {}"
        while listed := self._run(following, sql("listed > ?", listed))[0][0]:
            for event in self._events(
                sql("listed <> '' AND listed = ?", listed) & self._where, "time DESC", int(listed != "shadow")
            ):
                found[event.host] = event.quota
        return found

    def tool_lists(self) -> tuple[list[tuple[dict[str, int], Amount]], set[str]]:
        """Return each list of tools that was sent, with its cost, and all tools called since the selection's start."""
        costs, tenant = sums.by_tools(self._db, self._selection), self._selection.tenant
        where = sql("latest >= ?", self._selection.since)
        if tenant is not None:
            where &= sql("tenant = ?", key(tenant))
        found = dict(self._run("SELECT name, sent FROM history_tools WHERE {} ORDER BY latest", where))
        lists = [(msgspec.json.decode(found[name]), cost) for name, cost in costs.items() if found.get(name)]
        return lists, {name for name, sent in found.items() if not sent}

    def unused_tools(self) -> list[Unused]:
        """Return the tools and MCP servers that were sent and never called, dearest first."""
        lists, called = self.tool_lists()
        return unused_tools(ToolSet(sent, called, cost.requests, cost.usd) for sent, cost in lists)

    def _days(self) -> Iterator[tuple[str, Totals]]:
        """Yield the local days that have events, newest first."""
        rest, latest = self._selection, self.total().last
        while latest is not None:
            day = date.fromtimestamp(latest)
            start = min(datetime.combine(day, time()).timestamp(), latest)
            totals = self._total(replace(rest, since=max(start, rest.since)))
            rest = replace(rest, until=start)
            if totals.last is not None:
                yield day.isoformat(), totals
            latest = start - 1 if totals.last is not None else self._total(rest).last

    @cached_property
    def _dearest_tags(self) -> list[str]:
        return sums.dearest_tags(self._db, self._selection)

    def _tags(self, name: str | None) -> list[str]:
        return [tag for tag in self._dearest_tags if name is None or tag.startswith(f"{name}=")]

    def _by_tag(self, tags: list[str]) -> dict[str, Totals]:
        selection = self._selection
        if len(tags) <= _MOST_SUMMED_APART < len(self._dearest_tags) and not selection.tags:
            return {tag: self._total(replace(selection, tags=(tag,))) for tag in tags}
        found = sums.by_period(self._db, selection, "tag")
        return {tag: found[tag] for tag in tags}

    def _total(self, selection: Selection) -> Totals:
        return sums.by_period(self._db, selection).get("", Totals())

    def _conversations(self, limit: int | None, order: _Order) -> dict[str, Totals]:
        """Return the totals of at least the first `limit` conversations in an order."""
        if limit is None or limit > _MOST_NAMED:
            return sums.by_conversation(self._db, self._selection)
        # Without tags a whole conversation is one row, and grouping a million of them would be slow.
        best = f"ORDER BY {', '.join(f'{operand} DESC' for _, operand in order)}, 1 LIMIT {limit:d}"
        source = sums.conversation_rows(
            MAIN, self._selection, _IN_A_CONVERSATION, sums.BILLED, best * (not self._selection.tags)
        )
        ranks = ", ".join(f"{aggregate}({operand}) DESC" for aggregate, operand in order)
        found = self._run(
            f"SELECT conversation FROM ({{}}) AS found GROUP BY 1 ORDER BY {ranks}, 1 LIMIT ?", source, limit
        )
        return sums.by_conversation(self._db, self._selection, ["", *(name for (name,) in found)])

    def _described(self, conversation: str, totals: Totals) -> Conversation:
        if not conversation:
            return Conversation("", self._selection.tenant or "", "", totals)
        latest = self._events(sql("conversation = ?", conversation) & self._where, "time DESC", _LATEST_EVENTS)
        turn = next((event for event in latest if event.kind == "turn"), latest[0])
        return Conversation(conversation, turn.tenant, turn.model, totals)

    def _events(self, where: Sql, order: str, limit: int, offset: int = 0) -> list[Event]:
        statement = f"SELECT event FROM history_events WHERE {{}} ORDER BY {order} LIMIT ? OFFSET ?"
        return [rows.decode(event) for (event,) in self._run(statement, where, limit, offset)]

    def _run(self, statement: str, piece: Sql, *parameters: Any) -> list[Any]:
        """Return the rows of a statement that has `piece` in place of its `{}`."""
        return list(self._db.execute(statement.format(piece.text), (*piece.parameters, *parameters)))
