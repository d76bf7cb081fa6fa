"""Loads opencode's conversations from its SQLite database, or from the folders that earlier versions kept.

opencode 1 has the tables `session`, `message` and `part`. opencode 2 copies their rows into `session_v2` and
`session_message`, under the same ids, and goes on there. Both loaders give the entries that an export would give.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from pxcache_addon.files.reading import UnreadableFile, read_json
from pxcache_addon.offline.logs.opencode import HEADER, STEP_END
from pxcache_addon.offline.passed_over import holds_usage
from pxcache_core.prompt.jsonio import Json, try_parse

DATABASE_START = b"SQLite format 3\0"

_MESSAGE_TABLES = ("message", "session_message")
_SESSION_TABLES = ("session_v2", "session")
# The first three hold only parts and copies of messages. The others hold the user's logins, and are never read.
_OTHER_TABLES = (
    *("part", "session_part", "event"),
    *("account", "control_account", "credential", "session_share"),
)
_SEARCHED_ROWS = 200
_SEARCHED_CHARS = 100_000  # of a cell
_LARGEST_STEP_END = 4096  # bytes


def conversations_in(database: Path) -> list[str]:
    """Return the ids of a database's conversations, oldest first. Raises UnreadableFile."""
    with _opened(database) as connection:
        tables = [table for table in _MESSAGE_TABLES if _columns(connection, table)]
        if not tables:
            raise sqlite3.OperationalError(f"it has no table named {' or '.join(_MESSAGE_TABLES)}")
        sessions = []
        for table in tables:
            query = f"SELECT {_session_id(connection, table)} FROM {table} GROUP BY 1 ORDER BY min(rowid)"
            sessions += [session for (session,) in connection.execute(query)]
        return list(dict.fromkeys(sessions))


def unknown_tables_with_usage(database: Path) -> list[str]:
    """Return the names of the tables that hold token counts and are not read. Raises UnreadableFile."""
    with _opened(database) as connection:
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE 'CREATE VIRTUAL%'"
        names = {name for (name,) in connection.execute(query)}
        unknown = names.difference(_MESSAGE_TABLES, _SESSION_TABLES, _OTHER_TABLES)
        return sorted(table for table in unknown if any(map(holds_usage, _rows_as_text(connection, table))))


def _rows_as_text(connection: sqlite3.Connection, table: str) -> Iterator[str]:
    """Yield a table's first rows, with each cell written as a member of a JSON object."""
    quoted = table.replace('"', '""')
    for row in connection.execute(f'SELECT * FROM "{quoted}" LIMIT {_SEARCHED_ROWS}'):
        yield ", ".join(f'"{name}": {cell!s:.{_SEARCHED_CHARS}}' for name, cell in dict(row).items())


def entries_in(database: Path, session: str, *, with_text: bool) -> Iterator[Json | None]:
    """Yield a conversation's header and messages, with None for one that is not a JSON object. Raises UnreadableFile.

    A message that both generations hold is taken from the first, since the copy lacks all steps but the last.
    """
    with _opened(database) as connection:
        yield _header(connection, session)
        old = _message_rows(connection, "message", session)
        old_ids = {row["id"] for row in old}
        new = [row for row in _message_rows(connection, "session_message", session) if row["id"] not in old_ids]
        rows = old + new
        if old and new:
            rows.sort(key=lambda row: row.get("time_created") or 0)
        has_parts = bool(_columns(connection, "part"))
        for row in rows:
            message = try_parse(row["data"] or b"")
            if not isinstance(message, dict):
                yield None
            elif row["id"] in old_ids and has_parts:
                yield message | {"id": row["id"], "parts": _parts_of(connection, row["id"], with_text)}
            else:
                yield message | {"id": row["id"], "type": row.get("type")}


def _header(connection: sqlite3.Connection, session: str) -> Json:
    found: Json = {}
    for table in _SESSION_TABLES:
        if not found and _columns(connection, table):
            found = dict(connection.execute(f"SELECT * FROM {table} WHERE id = ?", [session]).fetchone() or {})
    place = {"parentID": found.get("parent_id"), "directory": found.get("directory")}
    return {"type": HEADER, "id": session, "cost": found.get("cost"), **place}


def _message_rows(connection: sqlite3.Connection, table: str, session: str) -> list[Json]:
    columns = _columns(connection, table)
    if not columns:
        return []
    order = "rowid"
    if "seq" in columns:
        order = "seq"
    elif "time_created" in columns:
        order = "time_created, id"
    query = f"SELECT * FROM {table} WHERE {_session_id(connection, table)} = ? ORDER BY {order}"
    return [dict(row) for row in connection.execute(query, [session])]


def _parts_of(connection: sqlite3.Connection, message_id: str, with_text: bool) -> list[Json]:
    """Return a message's parts, or without text only those that end a step, each with the time of its row."""
    wanted = "" if with_text else f"AND instr(data, '\"{STEP_END}\"')"
    parts = []
    for row in connection.execute(f"SELECT * FROM part WHERE message_id = ? {wanted} ORDER BY id", [message_id]):
        part = try_parse(row["data"] or b"")
        if isinstance(part, dict):
            parts.append(part | {"stored": dict(row).get("time_created")})
    return parts


def entries_under(folder: Path, *, with_text: bool) -> Iterator[Json | None]:
    """Yield the header and messages of a folder `storage/message/ID`, with None for one that is not a JSON object."""
    yield {"type": HEADER, "id": folder.name}
    for path in sorted(folder.glob("*.json")):
        try:
            parts = sorted((folder.parents[1] / "part" / path.stem).glob("*.json"))
            wanted = [part for part in parts if with_text or part.stat().st_size <= _LARGEST_STEP_END]
            yield read_json(path) | {"id": path.stem, "parts": list(map(read_json, wanted))}
        except (UnreadableFile, TypeError, OSError):
            yield None


@contextmanager
def _opened(database: Path) -> Iterator[sqlite3.Connection]:
    # A plain read-only connection would still create, or write to, the files of the write-ahead log.
    if not Path(f"{database}-wal").exists():
        mode = "immutable=1"
    elif Path(f"{database}-shm").exists():
        mode = "mode=ro&readonly_shm=1"
    else:
        mode = "mode=ro"
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?{mode}", uri=True)) as connection:
            connection.row_factory = sqlite3.Row
            connection.text_factory = lambda data: data.decode(errors="replace")
            yield connection
    except sqlite3.Error as error:
        raise UnreadableFile(database, f"cannot be read as opencode's database ({error})") from error


def _columns(connection: sqlite3.Connection, table: str) -> set[str]:
    """Return a table's columns, or none if it is missing: a copy that was made to be shared may hold only the usage."""
    return {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table])}


def _session_id(connection: sqlite3.Connection, table: str) -> str:
    """Return the SQL for a message's conversation."""
    if "session_id" in _columns(connection, table):
        return "session_id"
    return "coalesce(iif(json_valid(data), json_extract(data, '$.sessionID'), NULL), 'unknown')"
