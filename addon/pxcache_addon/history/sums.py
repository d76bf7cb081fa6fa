"""Adds up the figures of a selection from as few rows as possible."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pxcache_addon.history import rows
from pxcache_addon.history.rows import DRAW, TOOLS, Sums, key
from pxcache_addon.history.schema import EVERYONE, LAYOUTS, MAIN, PARTS, SPANS, Connection, Layout, marks, scope_of
from pxcache_addon.history.selection import Selection
from pxcache_addon.reporting.totals import Amount, Totals, dearest_first

BILLED = tuple(f"billed_{basis}_{unit}" for basis in ("reported", "estimated") for unit in ("usd", "tokens"))

_IN_PERIODS = {"": "''", "model": "model", "tenant": "substr(scope, 2)", "tag": "tag"}
_IN_REQUESTS = {"": "''", "model": "model", "tenant": "tenant", "tag": "tags"}


@dataclass(frozen=True)
class Sql:
    """A piece of a statement, with its parameters. `&` joins two conditions."""

    text: str
    parameters: tuple[Any, ...] = ()

    def __and__(self, other: "Sql") -> "Sql":
        return sql(f"{self.text} AND {other.text}", *self.parameters, *other.parameters)


def sql(text: str, *parameters: Any) -> Sql:
    return Sql(text, parameters)


_ALWAYS = sql("1 = 1")


def matching(selection: Selection, time: str = "time") -> Sql:
    """Return the condition on single events or requests. With `time + 0`, no database takes the index of times."""
    where = sql(f"{time} >= ? AND {time} < ?", selection.since, selection.until) & _owned(selection, "")
    return where & _tagged(selection, "tags")


def by_period(db: Connection, selection: Selection, by: str = "") -> dict[str, Totals]:
    """Return totals by model, tenant or tag, or all under the empty name."""
    parts = sql("part <> ? AND part <> ?", DRAW, TOOLS)
    found = (_summed(db, layout, selection, by, parts) for layout in LAYOUTS)
    return _totals((*under, *figures) for sums in found for under, figures in sums.items())


def dearest_tags(db: Connection, selection: Selection) -> list[str]:
    """Return all tags by what they were billed. There may be very many, so their other figures are not read."""
    sums = _summed(db, MAIN._replace(figures=BILLED), selection, "tag", _ALWAYS)
    ranks = {
        tag: (-usd - more_usd, -tokens - more_tokens, tag)
        for (tag, _, _), (_, _, usd, tokens, more_usd, more_tokens) in sums.items()
    }
    return sorted(ranks, key=ranks.__getitem__)


def by_tools(db: Connection, selection: Selection) -> dict[str, Amount]:
    """Return what each list of tools cost, by its key."""
    sums = _summed(db, PARTS, selection, "", sql("part = ?", TOOLS))
    return {name: rows.amount_in(figures, 2) for (_, _, name), figures in sums.items()}


def by_conversation(db: Connection, selection: Selection, only: Sequence[str] | None = None) -> dict[str, Totals]:
    """Return the totals of all the selection's conversations, or of `only` these."""
    among = _ALWAYS if only is None else sql(f"c.conversation IN ({marks(len(only))})", *only)
    found = []
    for layout in LAYOUTS:
        source = conversation_rows(
            layout, selection, among & sql("c.part <> ?", DRAW), ("part", "name", *layout.figures)
        )
        found += db.execute(
            f"""SELECT conversation, part, name, min(earliest), max(latest), {layout.sums}
            FROM ({source.text}) AS found GROUP BY conversation, part, name""",
            source.parameters,
        )
    return _totals(found)


def conversation_rows(layout: Layout, selection: Selection, among: Sql, columns: Sequence[str], best: str = "") -> Sql:
    """Return a query for rows to be summed: their conversation, earliest and latest time, and `columns`.

    They are the sums `c` that the time range holds whole, or the `best` of these, and the requests of the other sums.
    """
    since, until = selection.since, selection.until
    touched = among & sql("c.latest >= ? AND c.earliest < ?", since, until) & _owned(selection, "c.")
    touched &= sql("c.tags > ''") & _tagged(selection, "c.tags") if selection.tags else sql("c.tags = ''")
    whole = touched & sql("c.earliest >= ? AND c.latest < ?", since, until)
    cut = touched & sql("(c.earliest < ? OR c.latest >= ?)", since, until)
    cut &= sql("r.conversation = c.conversation AND r.tenant = c.tenant AND r.part = c.part AND r.name = c.name")
    cut &= sql("r.time >= c.earliest AND r.time <= c.latest AND r.time + 0 >= ? AND r.time + 0 < ?", since, until)
    cut &= sql("c.tags IN ('', r.tags)")
    of_whole, of_cut = ("".join(f", {table}.{column}" for column in columns) for table in "cr")
    return sql(
        f"""SELECT * FROM (
            SELECT c.conversation, c.earliest, c.latest{of_whole}
            FROM {layout.conversations} AS c WHERE {whole.text} {best}
        ) AS whole UNION ALL SELECT c.conversation, r.time, r.time{of_cut}
        FROM {layout.conversations} AS c CROSS JOIN {layout.requests} AS r WHERE {cut.text}""",
        *whole.parameters,
        *cut.parameters,
    )


def _owned(selection: Selection, table: str) -> Sql:
    where = _ALWAYS
    for column, value in (("tenant", selection.tenant), ("conversation", selection.conversation)):
        if value is not None:
            where &= sql(f"{table}{column} = ?", key(value))
    return where


def _tagged(selection: Selection, column: str) -> Sql:
    """Return the condition that a list of tags holds all of the selection's."""
    where = _ALWAYS
    for tag in selection.tags:
        where &= sql(f"replace({column}, ?, '') <> {column}", rows.tag_list([tag]))
    return where


def _summed(db: Connection, layout: Layout, selection: Selection, by: str, parts: Sql) -> Sums:
    """Return sums by group, part and name."""
    sums = Sums()
    for span, since, until in _cover(selection.since, selection.until, SPANS if selection.conversation is None else ()):
        piece = replace(selection, since=since, until=until)
        if span:
            table, where = layout.periods, _periods_of(piece, span, by) & parts
            columns = f"{_IN_PERIODS[by]}, part, name, min(earliest), max(latest)"
        else:
            table, where = (
                layout.requests,
                matching(piece, "time" if piece.conversation is None else "time + 0") & parts,
            )
            columns = f"{_IN_REQUESTS[by]}, part, name, min(time), max(time)"
        statement = f"SELECT {columns}, {layout.sums} FROM {table} WHERE {where.text} GROUP BY 1, 2, 3"
        for group, part, name, earliest, latest, *figures in db.execute(statement, where.parameters):
            for each in rows.tags_in(group) if by == "tag" else [group]:
                sums.add((each, part, name), earliest, latest, figures)
    return sums


def _cover(since: float, until: float, spans: Sequence[int]) -> Iterator[tuple[int, float, float]]:
    """Split a range into runs of whole periods, the longest possible, and two ends whose span is 0."""
    if since >= until:
        return
    if not spans:
        yield 0, since, until
        return
    span, *shorter = spans
    start, end = math.ceil(since / span) * span, math.floor(until / span) * span
    if start >= end:
        yield from _cover(since, until, shorter)
        return
    yield from _cover(since, start, shorter)
    yield span, start, end
    yield from _cover(end, until, shorter)


def _periods_of(piece: Selection, span: int, by: str) -> Sql:
    """Return the condition on the periods of one span that make up a piece of a selection."""
    where = sql("span = ? AND start >= ? AND start < ?", span, piece.since, piece.until)
    scope = scope_of(piece.tenant and key(piece.tenant))
    of_lists = where & sql("scope = ? AND substr(tag, 1, 1) = ','", scope) & _tagged(piece, "tag")
    if by == "tag":
        return of_lists if piece.tags else where & sql("scope = ? AND substr(tag, 1, 1) NOT IN ('', ',')", scope)
    if len(piece.tags) > 1:
        where &= sql(f"tag IN (SELECT tag FROM {MAIN.periods} WHERE {of_lists.text})", *of_lists.parameters)
    else:
        where &= sql("tag = ?", rows.tag_key(piece.tags[0]) if piece.tags else "")
    if scope == EVERYONE:  # one tag's rows are fewer than everyone's, so this keeps to their index
        return where & sql(f"scope || '' {'<>' if by == 'tenant' else '='} ?", scope)
    return where & sql("scope = ?", scope)


def _totals(found: Iterable[Sequence[Any]]) -> dict[str, Totals]:
    groups: dict[str, Totals] = defaultdict(Totals)
    for group, part, name, earliest, latest, *figures in found:
        groups[group].cover(earliest, latest)
        rows.set_part(groups[group], part, name, figures)
    for totals in groups.values():
        totals.causes = dearest_first(totals.causes)
    return dict(groups)
