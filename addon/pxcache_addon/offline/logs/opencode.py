"""Reads opencode's conversations, from its SQLite database or from the folders that earlier versions kept.

Both hold messages in order, each with its parts. A reply's part holds a tool's call together with its result.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from pxcache_addon.files.reading import UnreadableFile, read_json
from pxcache_addon.offline.fields import Tokens, seconds
from pxcache_addon.offline.logs.logged import Logged, Position, Reader, Sent, Turn
from pxcache_core.formats.fields import dig
from pxcache_core.prompt.jsonio import Json, try_parse
from pxcache_core.prompt.usage import Usage

DATABASE_START = b"SQLite format 3\0"

_WITH_PLANS = ("anthropic", "openai")  # opencode prices these providers' replies at 0 under a subscription's login


class _CacheCounts(Struct):
    read: Tokens = 0
    write: Tokens = 0


class _OpencodeCounts(Struct):
    input: Tokens = 0
    output: Tokens = 0
    reasoning: Tokens = 0
    total: Tokens = 0
    cache: _CacheCounts | None = None


class _Folders(Struct):
    cwd: str | None = None


class _ToolState(Struct):
    status: Any = None
    input: Any = None
    output: Any = None
    error: Any = None


class _OpencodePart(Struct):
    type: str
    text: Any = None
    ignored: Any = False
    metadata: Any = None
    tool: Any = None
    call_id: Any = field(default=None, name="callID")
    state: _ToolState = field(default_factory=_ToolState)


class _OpencodeMessage(Struct, rename={"session": "sessionID", "provider": "providerID", "model": "modelID"}):
    role: str
    session: str | None = None
    provider: str | None = None
    model: str | None = None
    variant: str | None = None
    time: Any = None
    path: _Folders | None = None
    tokens: _OpencodeCounts | None = None
    cost: Any = None
    summary: Any = None
    # These two are stored beside the message, and added when it is loaded.
    parts: list[_OpencodePart] = []
    subagent: bool = False


class Opencode(Reader):
    agent = "opencode"

    def __init__(self, *, keeps_text: bool) -> None:
        super().__init__(keeps_text=keeps_text)
        self._position = Position()

    def read(self, entry: Json, line: int) -> Iterator[Logged]:
        message = msgspec.convert(entry, _OpencodeMessage)
        position = self._position
        blocks = [block for part in message.parts for block in _blocks(part)]
        turn = self.turn_after(position.turn, message.role, blocks)
        turn.results = [_result(part) for part in message.parts if part.type == "tool"]
        if message.role == "assistant":
            logged = self._request(message, turn, line)
            if logged.sent.usage.input:
                yield logged
                position = Position(sent=logged.sent)
        if message.role == "assistant" and message.summary:
            self._position = Position(Turn(None, "user", turn.blocks), position.sent, compacted=True)
        else:
            self._position = replace(position, turn=turn)

    def _request(self, message: _OpencodeMessage, turn: Turn, line: int) -> Logged:
        usage = _usage(message.tokens or _OpencodeCounts())
        sent = Sent(seconds(dig(message.time, "created")), message.model or "", effort=message.variant or "")
        logged = Logged(
            id=f"{line} {sent.at} {usage.fresh} {usage.read} {usage.written}",  # a fork gives its copies new ids
            sent=sent,
            earlier=self._position.sent,
            reply=turn,
            conversation=message.session or "",
            project=(message.path or _Folders()).cwd or "",
            line=line,
            provider=message.provider or "",
            compacted=self._position.compacted or bool(message.summary),
            subagent=message.subagent,
            subscription=message.cost == 0 and message.provider in _WITH_PLANS,
        )
        logged.set_usage(usage)
        return logged


def _usage(tokens: _OpencodeCounts) -> Usage:
    cache = tokens.cache or _CacheCounts()
    read = cache.read or 0
    written = cache.write or 0
    size = (tokens.input or 0) + read + written
    output = tokens.output or 0
    if tokens.total != size + output:  # Some versions count the reasoning within the output.
        output += tokens.reasoning or 0
    return Usage.of_total(size, read, written, {}, output)


def _blocks(part: _OpencodePart) -> list[Json]:
    """Return a part as content of the Messages format, leaving out a call's result."""
    match part.type:
        case "text" if part.text and not part.ignored:
            return [{"type": "text", "text": part.text}]
        case "reasoning":
            signature = dig(part.metadata, "anthropic", "signature")
            return [{"type": "thinking", "thinking": part.text, "signature": signature}]
        case "tool":
            return [{"type": "tool_use", "id": part.call_id, "name": part.tool, "input": part.state.input or {}}]
    return []


def _result(part: _OpencodePart) -> Json:
    content = part.state.output or part.state.error or ""
    has_failed = part.state.status != "completed"
    return {"type": "tool_result", "tool_use_id": part.call_id, "content": content, "is_error": has_failed}


def conversations_in(database: Path) -> list[str]:
    """Return the ids of a database's conversations, oldest first. Raises UnreadableFile."""
    with _opened(database) as connection:
        query = f"SELECT {_session_id(connection)} FROM message GROUP BY 1 ORDER BY min(rowid)"
        return [session for (session,) in connection.execute(query)]


def messages_in(database: Path, session: str, *, with_parts: bool) -> Iterator[Json | None]:
    """Yield a conversation's messages, with None for one that is not a JSON object. Raises UnreadableFile."""
    with _opened(database) as connection:
        shared = {"sessionID": session, "subagent": _has_parent(connection, session)}
        order = "time_created, id" if "time_created" in _columns(connection, "message") else "rowid"
        query = f"SELECT id, CAST(data AS BLOB) FROM message WHERE {_session_id(connection)} = ? ORDER BY {order}"
        with_parts = with_parts and bool(_columns(connection, "part"))
        for message_id, data in connection.execute(query, [session]):
            message = try_parse(data or b"")
            if isinstance(message, dict):
                parts = _parts_of(connection, message_id) if with_parts else []
                yield message | shared | {"parts": parts}
            else:
                yield None


def _has_parent(connection: sqlite3.Connection, session: str) -> bool:
    if "parent_id" not in _columns(connection, "session"):
        return False
    return bool(connection.execute("SELECT 1 FROM session WHERE id = ? AND parent_id NOT NULL", [session]).fetchone())


def _parts_of(connection: sqlite3.Connection, message_id: str) -> list[Any]:
    rows = connection.execute("SELECT CAST(data AS BLOB) FROM part WHERE message_id = ? ORDER BY id", [message_id])
    parts = (try_parse(data) for (data,) in rows)
    return [part for part in parts if part]


def messages_under(folder: Path, *, with_parts: bool) -> Iterator[Json | None]:
    """Yield the messages of a folder `storage/message/ID`, with None for one that is not a JSON object."""
    for path in sorted(folder.glob("*.json")):
        try:
            parts = []
            if with_parts:
                parts = sorted((folder.parents[1] / "part" / path.stem).glob("*.json"))
            yield read_json(path) | {"parts": list(map(read_json, parts))}
        except (UnreadableFile, TypeError):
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
            yield connection
    except sqlite3.Error as error:
        raise UnreadableFile(database, f"cannot be read as opencode's database ({error})") from error


def _columns(connection: sqlite3.Connection, table: str) -> set[str]:
    """Return a table's columns, or none if it is missing: a copy that was made to be shared may hold only the usage."""
    return {name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", [table])}


def _session_id(connection: sqlite3.Connection) -> str:
    """Return the SQL for a message's conversation."""
    if "session_id" in _columns(connection, "message"):
        return "session_id"
    return "coalesce(iif(json_valid(data), json_extract(data, '$.sessionID'), NULL), 'unknown')"
