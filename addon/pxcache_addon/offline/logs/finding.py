"""Finds logs: where the agents keep them, or under the paths that a user names."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pxcache_addon.files.reading import UnreadableFile, name_of, open_binary, read_json, text_stream
from pxcache_addon.offline.logs import opencode_storage
from pxcache_addon.offline.passed_over import UNKNOWN_USAGE, holds_usage, passed_over
from pxcache_core.formats.fields import dig

_JSON_LINES_SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst")
# Such a file is a log only if its start shows that it is a chat of Gemini CLI or an export of opencode.
_OTHER_SUFFIXES = (".json", ".json.gz", ".ndjson", ".log", ".db", ".sqlite")
_DOCUMENT_SIGN = re.compile(r'"type"\s*:\s*"gemini"|"(?:id|sessionID)"\s*:\s*"ses_')
_SEARCHED_CHARS = 1_000_000
_NEVER_READ = ("auth.json", "mcp-auth.json", "oauth_creds.json", ".credentials.json")  # the agents' logins
_WITHOUT_LOGS = ("tool-results", "node_modules", ".git")


class Log(NamedTuple):
    """A file or folder with one conversation and its branches, or one conversation in opencode's database."""

    path: Path
    session: str = ""
    size: int = 0  # of the file, in bytes
    written: float = 0.0  # when the file last changed

    def __str__(self) -> str:
        return f"{self.path}#{self.session}" if self.session else str(self.path)

    @property
    def project(self) -> str:
        """The project as the log's folder tells it, for Claude Code, Gemini CLI and pi. Empty if it is elsewhere."""
        for chats in self.path.parents[:2]:
            if chats.name == "chats":
                return _start_of(chats.parent / ".project_root").strip() or chats.parent.name
        for outer, inner in pairwise(self.path.parts[:-1]):
            if outer in ("projects", "sessions") and inner.startswith("-"):
                return inner
        return ""

    @property
    def is_opencodes(self) -> bool:
        return bool(self.session) or self.path.is_dir()


def usual_folders(environ: Mapping[str, str], home: Path) -> list[Path]:
    """Return the agents' folders of logs, and a database that was moved, whether or not they exist."""

    def chosen(variable: str, default: Path) -> Path:
        if environ.get(variable):
            return Path(environ[variable]).expanduser()
        return default

    claude = [home / ".claude", chosen("XDG_CONFIG_HOME", home / ".config") / "claude"]
    codex = chosen("CODEX_HOME", home / ".codex")
    pi = chosen("PI_CODING_AGENT_DIR", home / ".pi" / "agent")
    gemini = chosen("GEMINI_CLI_HOME", home)
    opencode = chosen("XDG_DATA_HOME", home / ".local" / "share") / "opencode"
    folders = [
        *(chosen("CLAUDE_CONFIG_DIR", root) / "projects" for root in claude),
        codex / "sessions",
        codex / "archived_sessions",
        gemini / ".gemini" / "tmp",
        gemini / ".cache" / ".gemini" / "tmp",  # in its sandbox on macOS
        opencode,
        opencode / chosen("OPENCODE_DB", Path()),
        chosen("PI_CODING_AGENT_SESSION_DIR", pi / "sessions"),
        *_pi_session_folder(pi / "settings.json"),
        *_pi_session_folder(Path(".pi", "settings.json")),
    ]
    return list(dict.fromkeys(folders))


def _pi_session_folder(settings: Path) -> list[Path]:
    """Return the folder that a file of pi's settings names for its logs, if it names one."""
    with suppress(UnreadableFile):
        folder = dig(read_json(settings), "sessionDir")
        if folder and isinstance(folder, str):
            return [Path(os.path.expanduser(folder))]  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    return []


def find_logs(paths: Iterable[Path], problems: list[str]) -> list[Log]:
    """Return the logs at or under these paths, oldest first, and add to `problems` what cannot be read.

    That order credits a reply to the log that first held it, where a later copy does not say that it is one.
    """
    found: dict[Path, list[Log]] = {}
    unknown: set[Path] = set()
    for path in (file for given in paths for file in _candidates(given, problems, unknown)):
        try:
            if path.resolve() not in found:
                found[path.resolve()] = _logs_in(path, problems)
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
        except UnreadableFile as error:
            problems.append(str(error))
    unread = [path for path in unknown if path.resolve() not in found]
    if unread:
        problems.append(passed_over(f"{min(unread)}: {UNKNOWN_USAGE}", len(unread)))
    return sorted((log for logs in found.values() for log in logs), key=lambda log: (log.written, log.path))


def _logs_in(path: Path, problems: list[str]) -> list[Log]:
    """Return the logs that one file holds. Raises UnreadableFile and OSError."""
    if str(path) == "-" or path.is_fifo():
        raise UnreadableFile(name_of(path), "a log is read more than once, which a pipe cannot be; name a file")
    status = path.stat()
    sessions = [""]
    if _is_database(path):
        tables = opencode_storage.unknown_tables_with_usage(path)
        if tables:
            problems.append(passed_over(f"{path}, table {tables[0]}: {UNKNOWN_USAGE}", len(tables)))
        sessions = opencode_storage.conversations_in(path)
    return [Log(path, session, status.st_size, status.st_mtime) for session in sessions]


def holds_logs(path: Path) -> bool:
    """Return whether this is a folder, a database or a zstd file, as only agents' logs are."""
    return path.is_dir() or path.suffix == ".zst" or _is_database(path)


def _is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(opencode_storage.DATABASE_START)) == opencode_storage.DATABASE_START


def _candidates(path: Path, problems: list[str], unknown: set[Path]) -> Iterator[Path]:
    """Yield the path itself if it is a file, and otherwise the files and folders under it that may be logs.

    Other files that hold token counts are added to `unknown`.
    """
    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises in a closed folder)
        yield path
        return
    for file in _walk(path, problems):
        if file.name.endswith(_JSON_LINES_SUFFIXES) or _is_opencodes(file):
            yield file
        elif file.name.endswith(_OTHER_SUFFIXES) and file.name not in _NEVER_READ:
            start = _start_of(file)
            if '"projectHash"' in start or ('"messages"' in start and _DOCUMENT_SIGN.search(start)):
                yield file
            elif holds_usage(start):
                unknown.add(file)


def _walk(top: Path, problems: list[str]) -> Iterator[Path]:
    """Yield the files under a folder, and opencode's folders of messages, but not what lies beside agents' logs."""

    def note_problem(error: OSError) -> None:
        problems.append(f"{error.filename}: {error.strerror}")

    for root, folders, names in os.walk(top, onerror=note_problem):
        folder = Path(root)
        if _is_opencodes(folder):
            yield folder
            continue
        if folder.name == "storage" and "message" in folders:
            folders[:] = set(folders) - {"part", "session", "session_diff"}  # Parts are read with their messages.
        elif folder.name == "opencode" and ("storage" in folders or any(name.endswith(".db") for name in names)):
            folders[:] = {"storage"}.intersection(folders)  # The others hold copies of the user's projects.
        elif folder.parts[-3:-1] == (".gemini", "tmp"):
            folders[:] = {"chats"}.intersection(folders)
        if folder.name not in _WITHOUT_LOGS:
            yield from (folder / name for name in names)
        else:
            folders.clear()


def _is_opencodes(path: Path) -> bool:
    """Return whether this is named as opencode's database, or as one of its old folders of messages."""
    if path.suffix:
        return path.suffix == ".db" and path.name.startswith("opencode")
    return path.parts[-3:-1] == ("storage", "message")


def _start_of(file: Path) -> str:
    """Return the first text of a file, or none if it cannot be read, since nothing says that it is a log."""
    with suppress(UnreadableFile, OSError):
        if file.is_file():
            with open_binary(file) as stream:
                return text_stream(stream).read(_SEARCHED_CHARS)
    return ""
