"""Adds up the figures of selected requests with GROUP BY.

A sum is taken from a roll-up, by day or by conversation, whose rows know their earliest and latest time. Where the
selected time range cuts through a day or a conversation, the single requests of that one are added up instead.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from pxcache_addon.reporting.figures import Figures, dearest_first
from pxcache_addon.storage import history_rows as rows
from pxcache_addon.storage.history_rows import DRAW, MAIN, TOOLS
from pxcache_addon.storage.sql import Parameters, Sql, one_of

IN_RANGE = "time >= :since AND time < :until"

_IS_MAIN = f"part = '{MAIN}'"
_IS_RARE_AMOUNT = f"part NOT IN ('{MAIN}', '{DRAW}', '{TOOLS}')"
_BILLED = ("billed_reported_usd", "billed_estimated_usd", "billed_reported_tokens", "billed_estimated_tokens")
_DEAREST_FIRST = """
    sum(billed_reported_usd + billed_estimated_usd) DESC, sum(billed_reported_tokens + billed_estimated_tokens) DESC
"""
_MOST_NAMED = 1000  # conversations in one statement


class Summing:
    """The sums of the requests that meet `condition`, and lie between the parameters "since" and "until"."""

    def __init__(self, db: Sql, condition: str, parameters: Parameters) -> None:
        self._db = db
        self._condition = condition
        self._roll_up = "conversation" if "conversation" in parameters else "day"
        self._parameters = dict(parameters)
        # A row's day is the local day of whoever wrote it, which is at most one off the day in UTC.
        self._parameters["first_day"] = int(parameters["since"] // 86_400) - 1
        self._parameters["last_day"] = int(parameters["until"] // 86_400) + 1

    def total(self) -> Figures:
        return self.figures_by().get("", Figures())

    def figures_by(self, column: str = "") -> dict[str, Figures]:
        """Return the figures for each value of a column, or without a column all of them under the empty name."""
        roll_up = "conversation" if column == "conversation" else self._roll_up
        groups = [column] if column else []
        found = {}
        for sums in self.sums(roll_up, [*groups, "part"], rows.MAIN_COLUMNS, _IS_MAIN):
            found[sums.get(column, "")] = rows.main_figures(sums)
        for sums in self.sums(roll_up, [*groups, "part", "name"], rows.AMOUNT_COLUMNS, _IS_RARE_AMOUNT):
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
            SELECT conversation FROM ({self._rows("conversation", ["conversation", *_BILLED], _IS_MAIN)}) AS found
            GROUP BY conversation ORDER BY {order}, conversation LIMIT :limit OFFSET :offset
        """
        page = {"limit": 2**62 if limit is None else limit, "offset": offset}
        names = [name for (name,) in self._db.execute(query, self._parameters | page)]
        found = self._among("conversation", names).figures_by("conversation")
        return {name: found[name] for name in names}

    def count_conversations(self) -> int:
        source = self._rows("conversation", ["conversation"], _IS_MAIN)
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

    def sums(self, roll_up: str, groups: Sequence[str], columns: Sequence[str], parts: str) -> list[dict[str, Any]]:
        """Return for each group its sums of `columns` and its earliest and latest time, over the rows of some parts."""
        query = f"""
            SELECT {", ".join(groups)}, min(earliest), max(latest), {", ".join(f"sum({name})" for name in columns)}
            FROM ({self._rows(roll_up, [*groups, *columns], parts)}) AS found GROUP BY {", ".join(groups)}
        """
        names = [*groups, "earliest", "latest", *columns]
        return [dict(zip(names, row, strict=True)) for row in self._db.execute(query, self._parameters)]

    @cached_property
    def _billed_by_tag_list(self) -> dict[str, dict[str, Any]]:
        return {sums["tags"]: sums for sums in self.sums(self._roll_up, ["tags"], _BILLED, _IS_MAIN)}

    def _among(self, column: str, values: Sequence[str]) -> "Summing":
        """Return sums that need to hold only these values of a column. They hold all, if the values are too many."""
        if len(values) > _MOST_NAMED:
            return self
        condition, parameters = one_of(column, values) if values else ("false", {})
        return Summing(self._db, f"{self._condition} AND {condition}", {**self._parameters, **parameters})

    def _rows(self, roll_up: str, columns: Sequence[str], parts: str) -> str:
        """Return a query for the rows to add up: those of a roll-up, and single requests where the range cuts it."""
        touched = f"{self._condition} AND latest >= :since AND earliest < :until"
        if roll_up == "day":
            touched += " AND day BETWEEN :first_day AND :last_day"
        cut = f"""
            SELECT {roll_up} FROM history_by_{roll_up}
            WHERE {_IS_MAIN} AND {touched} AND (earliest < :since OR latest >= :until)
        """
        return f"""
            SELECT earliest, latest, {", ".join(columns)} FROM history_by_{roll_up}
            WHERE {parts} AND {touched} AND {roll_up} NOT IN ({cut})
            UNION ALL
            SELECT time, time, {", ".join(columns)} FROM history_figures
            WHERE {parts} AND {self._condition} AND {IN_RANGE} AND {roll_up} IN ({cut})
        """
