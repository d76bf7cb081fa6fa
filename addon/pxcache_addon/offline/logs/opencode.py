"""Reads opencode's conversations, from its SQLite database or from the folders that earlier versions kept.

Both hold messages in order, each with its parts. A reply's part holds a tool's call together with its result.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from msgspec.structs import replace

from pxcache_addon.files.reading import UnreadableFile, read_json
from pxcache_addon.offline.fields import member, seconds
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn, tokens_in
from pxcache_core.formats.base import dig
from pxcache_core.prompt.jsonio import Json, try_parse
from pxcache_core.prompt.usage import Usage

DATABASE_START = b"SQLite format 3\0"

_WITH_PLANS = ("anthropic", "openai")  # opencode prices these providers' replies at 0 under a subscription's login


class Opencode(Reader):
    agent = "opencode"

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._position = Position()

    def read(self, entry: Json, line: int) -> Iterator[Logged]:
        position, parts = self._position, member(entry, "parts", list, [])
        turn = self.turn_after(position.turn, member(entry, "role", str), [b for p in parts for b in _blocks(p)])
        turn.results = [_result(part) for part in parts if part.get("type") == "tool"]
        if turn.role == "assistant" and (logged := self._request(entry, turn, line)).sent.usage.input:
            yield logged
            position = Position(sent=logged.sent)
        if turn.role == "assistant" and entry.get("summary"):
            self._position = Position(Turn(None, "user", turn.blocks), position.sent, compacted=True)
        else:
            self._position = replace(position, turn=turn)

    def _request(self, entry: Json, turn: Turn, line: int) -> Logged:
        tokens, provider = member(entry, "tokens", dict, {}), member(entry, "providerID", str, "")
        fresh, output, reasoning, total = tokens_in(tokens, "input", "output", "reasoning", "total")
        read, written = tokens_in(member(tokens, "cache", dict, {}), "read", "write")
        if total != fresh + read + written + output:  # Some versions count the reasoning within the output.
            output += reasoning
        sent = Sent(seconds(dig(entry, "time", "created")), member(entry, "modelID", str, ""))
        sent.effort = member(entry, "variant", str, "")
        return Logged(
            id=f"{line} {sent.at} {fresh} {read} {written}",  # a fork gives its copies new ids
            sent=sent,
            earlier=self._position.sent,
            reply=turn,
            conversation=member(entry, "sessionID", str, ""),
            project=member(member(entry, "path", dict, {}), "cwd", str, ""),
            line=line,
            provider=provider,
            compacted=self._position.compacted or bool(entry.get("summary")),
            subagent=bool(entry.get("subagent")),
            subscription=entry.get("cost") == 0 and provider in _WITH_PLANS,
        ).billed(Usage.of_total(fresh + read + written, read, written, {}, output))


def conversations_in(database: Path) -> list[str]:
    """Return the ids of a database's conversations, oldest first. Raises UnreadableFile."""
    with _opened(database) as connection:
        query = f"SELECT {_session_id(connection)} FROM message GROUP BY 1 ORDER BY min(rowid)"
        return [session for (session,) in connection.execute(query)]


def messages_in(database: Path, session: str, *, with_parts: bool) -> Iterator[Json | None]:
    """Yield a conversation's messages, with None for one that is not a JSON object. Raises UnreadableFile."""
    with _opened(database) as connection:
        query = "SELECT count(*) FROM session WHERE id = ? AND parent_id NOT NULL"
        has_sessions = "parent_id" in _columns(connection, "session")
        shared = {"sessionID": session, "subagent": has_sessions and connection.execute(query, [session]).fetchone()[0]}
        order = "time_created, id" if "time_created" in _columns(connection, "message") else "rowid"
        query = f"SELECT id, CAST(data AS BLOB) FROM message WHERE {_session_id(connection)} = ? ORDER BY {order}"
        with_parts = with_parts and bool(_columns(connection, "part"))
        for message_id, data in connection.execute(query, [session]):
            query = "SELECT CAST(data AS BLOB) FROM part WHERE message_id = ? ORDER BY id"
            parts = [try_parse(part) for (part,) in connection.execute(query, [message_id])] if with_parts else []
            message = try_parse(data or b"")
            yield message | shared | {"parts": list(filter(None, parts))} if isinstance(message, dict) else None


def messages_under(folder: Path, *, with_parts: bool) -> Iterator[Json | None]:
    """Yield the messages of a folder `storage/message/ID`, with None for one that is not a JSON object."""
    for path in sorted(folder.glob("*.json")):
        try:
            parts = sorted((folder.parents[1] / "part" / path.stem).glob("*.json")) if with_parts else []
            yield read_json(path) | {"parts": list(map(read_json, parts))}
        except (UnreadableFile, TypeError):
            yield None


@contextmanager
def _opened(database: Path) -> Iterator[sqlite3.Connection]:
    # A plain read-only connection would still create, or write to, the files of the write-ahead log.
    has_log, has_index = (Path(f"{database}-{end}").exists() for end in ("wal", "shm"))
    mode = "immutable=1" if not has_log else "mode=ro&readonly_shm=1" if has_index else "mode=ro"
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?{mode}", uri=True)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise UnreadableFile(database, f"cannot be read as opencode's database ({error})") from error


def _columns(connection: sqlite3.Connection, table: str) -> set[str]:
    """Return a table's columns, or none if it is missing: a copy that was made to be shared may hold only the usage."""
    return {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table])}


def _session_id(connection: sqlite3.Connection) -> str:
    """Return the SQL for a message's conversation."""
    in_data = "coalesce(iif(json_valid(data), json_extract(data, '$.sessionID'), NULL), 'unknown')"
    return "session_id" if "session_id" in _columns(connection, "message") else in_data


def _blocks(part: Json) -> list[Json]:
    match member(part, "type", str):
        case "text" if part.get("text") and not part.get("ignored"):
            return [{"type": "text", "text": part["text"]}]
        case "reasoning":
            signature = dig(part, "metadata", "anthropic", "signature")
            return [{"type": "thinking", "thinking": part.get("text"), "signature": signature}]
        case "tool":
            arguments = dig(part, "state", "input") or {}
            return [{"type": "tool_use", "id": part.get("callID"), "name": part.get("tool"), "input": arguments}]
    return []


def _result(part: Json) -> Json:
    state = member(part, "state", dict, {})
    content, failed = state.get("output") or state.get("error") or "", state.get("status") != "completed"
    return {"type": "tool_result", "tool_use_id": part.get("callID"), "content": content, "is_error": failed}
