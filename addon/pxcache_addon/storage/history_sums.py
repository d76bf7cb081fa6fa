"""Adds up the figures of selected requests with GROUP BY.

A sum is taken from the smallest roll-up that has the columns in question. Where the selected time range cuts through a
day, the single requests of that day are added up instead.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from pxcache_addon.reporting.figures import Figures, dearest_first
from pxcache_addon.storage import history_rows as rows
from pxcache_addon.storage.history_rows import BY_DAY, MAIN, ROLL_UPS
from pxcache_addon.storage.sql import Parameters, Sql, one_of, sums_of

IN_RANGE = "time >= :since AND time < :until"

_OVERLAPS_RANGE = "day BETWEEN :first_day AND :last_day AND latest >= :since AND earliest < :until"
_BILLED = ("billed_reported_usd", "billed_estimated_usd", "billed_reported_tokens", "billed_estimated_tokens")
_DEAREST_FIRST = """
    sum(billed_reported_usd + billed_estimated_usd) DESC, sum(billed_reported_tokens + billed_estimated_tokens) DESC
"""
_MOST_NAMED = 1000  # conversations in one statement


class Summing:
    """The sums of the requests that lie between the parameters "since" and "until", and meet all `conditions`.

    Each condition is listed under the column that it tests.
    """

    def __init__(self, db: Sql, conditions: Mapping[str, str], parameters: Parameters) -> None:
        self._db = db
        self._conditions = dict(conditions)
        self._parameters = dict(parameters)
        # A row's day is the local day of whoever wrote it, which is at most one off the day in UTC.
        self._parameters["first_day"] = int(parameters["since"] // 86_400) - 1
        self._parameters["last_day"] = int(parameters["until"] // 86_400) + 1

    def total(self) -> Figures:
        return self.figures_by().get("", Figures())

    def figures_by(self, column: str = "") -> dict[str, Figures]:
        """Return the figures for each value of a column, or without a column all of them under the empty name."""
        groups = [column] if column else []
        found = {}
        for sums in self.sums([MAIN], groups, rows.MAIN_COLUMNS):
            found[sums.get(column, "")] = rows.main_figures(sums)
        for sums in self.sums(rows.RARE_PARTS, [*groups, "part", "name"], rows.AMOUNT_COLUMNS):
            rows.set_part(found[sums.get(column, "")], sums["part"], sums["name"], rows.amount_in(sums))
        for figures in found.values():
            figures.causes = dearest_first(figures.causes)
        return found

    def figures_by_conversation(
        self, limit: int | None, offset: int = 0, *, newest_first: bool = False
    ) -> dict[str, Figures]:
        """Return the figures of the dearest or the newest conversations, in that order."""
        order = "max(latest) DESC" if newest_first else _DEAREST_FIRST
        query = f"""
            SELECT conversation FROM ({self._rows([MAIN], ["conversation"], _BILLED)}) AS found
            GROUP BY conversation ORDER BY {order}, conversation LIMIT :limit OFFSET :offset
        """
        page = {"limit": 2**62 if limit is None else limit, "offset": offset}
        names = [name for (name,) in self._db.execute(query, self._parameters | page)]
        found = self._among("conversation", names).figures_by("conversation")
        return {name: found[name] for name in names}

    def count_conversations(self) -> int:
        source = self._rows([MAIN], ["conversation"], ())
        query = f"SELECT count(DISTINCT conversation) FROM ({source}) AS found"
        return int(self._db.execute(query, self._parameters).fetchone()[0])

    def figures_by_tag(self, tags: Sequence[str]) -> dict[str, Figures]:
        """Return the figures of some tags. A request counts under each of its own."""
        found = {tag: Figures() for tag in tags}
        lists = [listed for listed in self._billed_by_tag_list if not found.keys().isdisjoint(rows.tags_in(listed))]
        for listed, figures in self._among("tags", lists).figures_by("tags").items():
            for tag in found.keys() & rows.tags_in(listed):
                found[tag] += figures
        for figures in found.values():
            figures.causes = dearest_first(figures.causes)
        return found

    @cached_property
    def dearest_tags(self) -> list[str]:
        """All tags by what they were billed. There may be very many, so their other figures are not read."""
        usd: dict[str, float] = defaultdict(float)
        tokens: dict[str, float] = defaultdict(float)
        for listed, sums in self._billed_by_tag_list.items():
            for tag in rows.tags_in(listed):
                usd[tag] += sums["billed_reported_usd"] + sums["billed_estimated_usd"]
                tokens[tag] += sums["billed_reported_tokens"] + sums["billed_estimated_tokens"]
        return sorted(usd, key=lambda tag: (-usd[tag], -tokens[tag], tag))

    def sums(self, parts: Sequence[str], groups: Sequence[str], columns: Sequence[str]) -> list[dict[str, Any]]:
        """Return for each group its sums of `columns` and its earliest and latest time, over the rows of some parts."""
        grouping = f"GROUP BY {', '.join(groups)}" if groups else ""
        query = f"""
            SELECT {sums_of(columns)}, {", ".join(["min(earliest)", "max(latest)", *groups])}
            FROM ({self._rows(parts, groups, columns)}) AS found {grouping}
        """
        names = [*columns, "earliest", "latest", *groups]
        found = self._db.execute(query, self._parameters)
        return [dict(zip(names, row, strict=True)) for row in found if row[0] is not None]

    @cached_property
    def _billed_by_tag_list(self) -> dict[str, dict[str, Any]]:
        return {sums["tags"]: sums for sums in self.sums([MAIN], ["tags"], _BILLED)}

    def _among(self, column: str, values: Sequence[str]) -> "Summing":
        """Return sums that are narrowed to some of the selected values of a column, unless those are too many."""
        if len(values) > _MOST_NAMED:
            return self
        condition, parameters = one_of(column, values) if values else ("false", {})
        return Summing(self._db, self._conditions | {column: condition}, self._parameters | dict(parameters))

    @cached_property
    def _cut_days(self) -> str:
        """The days of which only some requests lie in the time range, with commas between."""
        query = f"""
            SELECT DISTINCT day FROM {BY_DAY.table}
            WHERE part = '{MAIN}' AND {_OVERLAPS_RANGE} AND (earliest < :since OR latest >= :until)
        """
        return ", ".join(str(day) for (day,) in self._db.execute(query, self._parameters))

    def _rows(self, parts: Sequence[str], groups: Sequence[str], columns: Sequence[str]) -> str:
        """Return a query for the rows to add up: those of a roll-up, and the single requests of the cut days."""
        needed = {*groups, *self._conditions}
        roll_up = next(each for each in ROLL_UPS if needed <= set(each.key) and each.left_out not in parts)
        listed_parts = ", ".join(f"'{part}'" for part in parts)
        condition = " AND ".join([f"part IN ({listed_parts})", *self._conditions.values()])
        names = ", ".join([*groups, *columns])
        query = f"SELECT earliest, latest, {names} FROM {roll_up.table} WHERE {condition} AND {_OVERLAPS_RANGE}"
        if not self._cut_days:
            return query
        return f"""
            {query} AND day NOT IN ({self._cut_days}) UNION ALL
            SELECT time, time, {names} FROM history_figures
            WHERE {condition} AND {IN_RANGE} AND day IN ({self._cut_days})
        """
