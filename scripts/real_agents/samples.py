"""Keeps the logs that an agent wrote in a trial as test samples, without the agent's own prompts or local paths."""

import gzip
import json
import platform
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

LOGS = {  # under the agent's home folder
    "claude-opus": ".claude/projects/**/*.jsonl",
    "codex": ".codex/sessions/**/*.jsonl",
    "opencode": ".local/share/opencode/opencode.db",
    "pi": ".pi/agent/sessions/**/*.jsonl",
}

_HOME = "/home/user"
_LONGEST_KEPT = 80  # characters, of a string outside a tool's call or result
_LONGEST_PROSE = 55
_FILLER = "This text stands in for one of the same length. "
_SCRIPTED = (
    *("tool_use", "tool_result"),  # Claude Code
    *("function_call", "custom_tool_call", "custom_tool_call_output"),  # Codex
    "tool",  # opencode
    *("toolCall", "toolResult"),  # pi
)
_TABLES = ("session", "message", "part")


def keep(name: str, trial: Path, samples: Path) -> None:
    """Replace an agent's samples with a trial's logs, gzipped, and with the provider's own sums of their usage."""
    target = samples / name
    shutil.rmtree(target, ignore_errors=True)
    for log in (trial / "home").glob(LOGS[name]):
        data = _database(log, trial) if log.suffix == ".db" else _lines(log, trial)
        copy = target / _relocated(f"{log.relative_to(trial / 'home')}.gz", trial).removeprefix(".")
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(gzip.compress(data, mtime=0))
    shutil.copy(trial / "billed.json", samples / f"{name}.json")


def _lines(log: Path, trial: Path) -> bytes:
    return "".join(_scrubbed(line, trial) + "\n" for line in log.read_text().splitlines()).encode()


def _database(log: Path, trial: Path) -> bytes:
    with closing(sqlite3.connect(log)) as original, closing(sqlite3.connect(":memory:")) as copy:
        for (statement,) in original.execute(
            "SELECT sql FROM sqlite_master WHERE tbl_name IN (?, ?, ?) AND sql NOT NULL", _TABLES
        ):
            copy.execute(statement)
        for table in _TABLES:
            for row in original.execute(f"SELECT * FROM {table}"):
                cells = [_cell(cell, trial) if isinstance(cell, str) else cell for cell in row]
                copy.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(cells))})", cells)
        copy.commit()
        return copy.serialize()


def _cell(text: str, trial: Path) -> str:
    return _scrubbed(text, trial) if text.startswith("{") else _relocated(text, trial)


def _scrubbed(document: str, trial: Path) -> str:
    return json.dumps(_masked(json.loads(_relocated(document, trial))), ensure_ascii=False, separators=(",", ":"))


def _relocated(text: str, trial: Path) -> str:
    """Return the text with the trial's folder as a user's home, also where a path is spelled with dashes."""
    text = text.replace(f"{trial}/home", _HOME).replace(platform.release(), "6.0")
    for separator in "/-":
        text = text.replace(str(trial)[1:].replace("/", separator), _HOME[1:].replace("/", separator))
    return text


def _masked(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_masked, value))
    if isinstance(value, dict):
        return value if _is_scripted(value) else {name: _masked(member) for name, member in value.items()}
    if isinstance(value, str) and len(value) > (_LONGEST_PROSE if " " in value else _LONGEST_KEPT):
        return (_FILLER * (len(value) // len(_FILLER) + 1))[: len(value)]
    return value


def _is_scripted(record: dict[str, Any]) -> bool:
    """Return whether a record is a tool's call or result, whose text comes from the made-up project."""
    return record.get("type", record.get("role")) in _SCRIPTED
