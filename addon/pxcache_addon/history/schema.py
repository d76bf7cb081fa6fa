"""The history's tables, and what it needs of a database. The status line imports this, so it imports nothing slow.

Figures are kept for each request, and added up by period and by conversation. A query takes whole periods or
conversations from the sums, and only the ends of its time range from single requests.

The figures that nearly every request has are columns of the `MAIN` tables. Each rarer amount is a row of the `PARTS`
tables, such as the part "causes" with the name "entry expired". So a new figure needs no new column.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from hashlib import sha256
from typing import Any, NamedTuple, Protocol

VERSION = 1
FILE_NAME = "history.sqlite3"

SPANS = (30 * 86_400, 86_400, 3600)  # of the periods, in seconds; each begins at a multiple of its span
EVERYONE = "*"  # the scope of all tenants together
NANO = 1e9  # dollars are stored as whole billionths, so that a sum does not depend on its order
MILLI = 1e3  # and price units as thousandths

COUNTS = ("requests", "failed", "skipped", "read_tokens", "input_tokens")
UNITS = ("billed_units", "direct_units")
AMOUNTS = ("billed_reported", "billed_estimated", "saved_measured", "saved_estimated", "direct", "output")
_OF_AMOUNT = ("requests", "tokens", "usd", "unpriced")


class Layout(NamedTuple):
    """Three tables with the same columns of figures."""

    requests: str
    periods: str
    conversations: str
    figures: tuple[str, ...]

    @property
    def sums(self) -> str:
        return ", ".join(f"sum({column})" for column in self.figures)


MAIN = Layout(
    *("history_requests", "history_periods", "history_conversations"),
    (*COUNTS, *UNITS, *(f"{amount}_{column}" for amount in AMOUNTS for column in _OF_AMOUNT)),
)
PARTS = Layout(
    *("history_request_parts", "history_period_parts", "history_conversation_parts"),
    (*_OF_AMOUNT, "units", "typed_turns", "rereads"),  # the last three are the holdout's
)
LAYOUTS = (MAIN, PARTS)


def _tables(layout: Layout) -> tuple[str, ...]:
    requests, periods, conversations, columns = layout
    figures = ", ".join(f"{column} DOUBLE PRECISION NOT NULL" for column in columns)
    named = "part TEXT NOT NULL, name TEXT NOT NULL"
    sums = f"{named}, earliest DOUBLE PRECISION NOT NULL, latest DOUBLE PRECISION NOT NULL, {figures}"
    return (
        f"""CREATE TABLE {requests} (
            id TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, tenant TEXT NOT NULL, tags TEXT NOT NULL,
            conversation TEXT NOT NULL, model TEXT NOT NULL, turn BIGINT NOT NULL, {named}, {figures})""",
        f"CREATE INDEX {requests}_by_time ON {requests} (time)",
        f"CREATE INDEX {requests}_by_conversation ON {requests} (conversation, tenant, part, time)",
        # A request counts in its tenant's scope and in everyone's. Its `tag` is "", each tag, and their whole list.
        f"""CREATE TABLE {periods} (
            scope TEXT NOT NULL, tag TEXT NOT NULL, span BIGINT NOT NULL, start BIGINT NOT NULL, model TEXT NOT NULL,
            {sums}, PRIMARY KEY (scope, span, start, tag, model, part, name))""",
        f"CREATE INDEX {periods}_by_tag ON {periods} (tag, span, start, scope)",
        # Here `tags` is "" and the whole list. `start` is 0, or the day for the requests that are in no conversation.
        f"""CREATE TABLE {conversations} (
            conversation TEXT NOT NULL, tenant TEXT NOT NULL, tags TEXT NOT NULL, start BIGINT NOT NULL,
            {sums}, PRIMARY KEY (conversation, tenant, tags, start, part, name))""",
    )


TABLES = (
    # `event` is JSON. `tags` reads ",a=1,b=2,". `listed` marks shadow checks, and each host's quotas.
    """CREATE TABLE history_events (
        id TEXT NOT NULL, time DOUBLE PRECISION NOT NULL, tenant TEXT NOT NULL, tags TEXT NOT NULL,
        conversation TEXT NOT NULL, session TEXT NOT NULL, listed TEXT NOT NULL,
        cause TEXT NOT NULL, lost_usd DOUBLE PRECISION NOT NULL, lost_tokens DOUBLE PRECISION NOT NULL,
        event TEXT NOT NULL, PRIMARY KEY (id, time))""",
    "CREATE INDEX history_events_by_time ON history_events (time, tenant, tags)",
    "CREATE INDEX history_events_by_conversation ON history_events (conversation, time)",
    "CREATE INDEX history_events_by_session ON history_events (session, time, conversation) WHERE session <> ''",
    "CREATE INDEX history_events_listed ON history_events (listed, time, tenant, tags) WHERE listed <> ''",
    """CREATE INDEX history_misses ON history_events (lost_usd DESC, lost_tokens DESC, time, id, tenant, tags, cause)
        WHERE cause <> ''""",
    *_tables(MAIN),
    *_tables(PARTS),
    """CREATE INDEX history_conversations_by_time ON history_conversations (
        tags, latest, earliest, tenant, conversation,
        billed_reported_usd, billed_estimated_usd, billed_reported_tokens, billed_estimated_tokens)""",
    f"""CREATE INDEX history_draws ON history_conversation_parts (
        tags, latest, earliest, tenant, conversation, part, name, {", ".join(PARTS.figures)}) WHERE part = 'draw'""",
    # Each distinct list of tools, as JSON under a hash of its names, and each tool that was called, with no JSON.
    """CREATE TABLE history_tools (
        tenant TEXT NOT NULL, name TEXT NOT NULL, latest DOUBLE PRECISION NOT NULL, sent TEXT NOT NULL,
        PRIMARY KEY (name, tenant))""",
    # What is older than `since` was pruned or purged, and is not taken in again. Everyone's row is the writers' lock.
    "CREATE TABLE history_scopes (scope TEXT PRIMARY KEY, since DOUBLE PRECISION NOT NULL, revision BIGINT NOT NULL)",
    f"INSERT INTO history_scopes VALUES ('{EVERYONE}', 0, 0)",
    # How far each file of an event log has been read.
    "CREATE TABLE history_logs (file TEXT PRIMARY KEY, bytes BIGINT NOT NULL, ending TEXT NOT NULL)",
)


class Connection(Protocol):
    """Runs statements whose placeholder is `?`."""

    def execute(self, sql: str, parameters: Sequence[Any] = ..., /) -> Any: ...

    def executemany(self, sql: str, rows: Iterable[Sequence[Any]], /) -> Any: ...


class Connections(Protocol):
    """A database that has `TABLES`. It may be used from several threads, and each failure is a `HistoryError`."""

    def reader(self) -> AbstractContextManager[Connection]:
        """Yield a connection that sees one state of the database throughout."""

    def transaction(self) -> AbstractContextManager[Connection]:
        """Yield a connection whose statements take effect together, or not at all."""

    def turn_to_prune(self) -> AbstractContextManager[bool]:
        """Yield whether this process may prune now, which it need not while another does."""

    def reclaim(self) -> None:
        """Leave no trace of deleted rows, and give their space back."""

    def close(self) -> None: ...


def scope_of(tenant: str | None) -> str:
    """Return the scope of a tenant's sums, or of everyone's for None."""
    return EVERYONE if tenant is None else f"={tenant}"


def purged_scope(tenant: str) -> str:
    """Return the scope under which a tenant's purge is noted. It is a hash, so that not even the name is kept."""
    return f"#{sha256(tenant.encode()).hexdigest()}"


def session_key(session_id: str) -> str:
    """Return what an event holds for the id that a client gives its session."""
    return sha256(session_id.encode(errors="replace")).hexdigest()[:16]


def marks(count: int) -> str:
    """Return so many placeholders."""
    return ", ".join("?" * count)
