"""Keeps the logs that an agent wrote in a trial as test samples, without the agent's own prompts or local paths."""

import gzip
import json
import platform
import re
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any

from .agents import AGENTS

LOGS = {  # under the agent's home folder
    "claude-opus": ".claude/projects/**/*.jsonl",
    "codex": ".codex/sessions/**/*.jsonl",
    "gemini": ".gemini/tmp/**/*",
    "gemini-early": ".gemini/tmp/**/*",
    "opencode": ".local/share/opencode/opencode.db",
    "opencode2-upgraded": ".local/share/opencode/opencode.db",
    "pi": ".pi/agent/sessions/**/*.jsonl",
    "pi-upkeep": ".pi/**/*.jsonl",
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
_SCRIPTED_PARTS = {"functionCall", "functionResponse"}  # Gemini CLI
_TABLES = ("session", "message", "part", "session_v2", "session_message")


def keep(name: str, trial: Path, samples: Path) -> None:
    """Replace an agent's samples with a trial's logs, gzipped, and with the provider's own sums of their usage."""
    target = samples / name
    shutil.rmtree(target, ignore_errors=True)
    for log in filter(Path.is_file, (trial / "home").glob(LOGS[name])):
        data = _database(log, trial) if log.suffix == ".db" else _lines(log, trial)
        _store(target / _relocated(str(log.relative_to(trial / "home")), trial).removeprefix("."), data)
    trials = [trial]
    if AGENTS[name].follows:
        trials.append(trial.with_name(trial.name.replace(name, AGENTS[name].follows)))
        _keep_exports(trials, samples / "exports")
    billed: Counter[str] = Counter()
    for each in trials:
        billed.update(json.loads((each / "billed.json").read_text()))
    (samples / f"{name}.json").write_text(json.dumps(billed))


def _keep_exports(trials: list[Path], target: Path) -> None:
    """Keep what each trial's agent exported, in a folder for each, with the provider's sums for that trial alone."""
    shutil.rmtree(target, ignore_errors=True)
    for trial in trials:
        folder = target / trial.name.rpartition("-")[0]
        for export in trial.glob("*.export.json"):
            _store(folder / export.name, _scrubbed(export.read_text(), trial).encode())
        shutil.copy(trial / "billed.json", folder.with_suffix(".json"))


def _store(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    Path(f"{path}.gz").write_bytes(gzip.compress(data, mtime=0))


def _lines(log: Path, trial: Path) -> bytes:
    if log.suffix == ".json":
        return json.dumps(_masked(json.loads(_relocated(log.read_text(), trial))), indent=2).encode()
    return "".join(_cell(line, trial) + "\n" for line in log.read_text().splitlines()).encode()


def _database(log: Path, trial: Path) -> bytes:
    with closing(sqlite3.connect(log)) as original, closing(sqlite3.connect(":memory:")) as copy:
        tables = set()
        for table, statement in original.execute("SELECT tbl_name, sql FROM sqlite_master WHERE sql NOT NULL"):
            if table in _TABLES:
                copy.execute(statement)
                tables.add(table)
        for table in sorted(tables):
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
    """Return the text with any trial's folder as a user's home, also where a path is spelled with dashes."""
    text = text.replace(platform.release(), "6.0")
    for separator in "/-":
        scratch = re.escape(f"{trial.parent}/"[1:].replace("/", separator))
        text = re.sub(rf"{scratch}[\w-]+?-observe(?:/home)?", _HOME[1:].replace("/", separator), text)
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
    return record.get("type", record.get("role")) in _SCRIPTED or not _SCRIPTED_PARTS.isdisjoint(record)
