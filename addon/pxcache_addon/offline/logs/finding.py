"""Finds logs: where the agents keep them, or under the paths that a user names."""

import os
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from pxcache_addon.files.reading import UnreadableFile, name_of
from pxcache_addon.offline.logs import opencode

_JSON_LINES_SUFFIXES = (".jsonl", ".jsonl.gz", ".jsonl.zst")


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
        """The name that Claude Code and pi give the folder of a project's logs, or empty if the log is elsewhere."""
        for outer, inner in pairwise(self.path.parts[:-1]):
            if outer in ("projects", "sessions") and inner.startswith("-"):
                return inner
        return ""

    @property
    def is_opencodes(self) -> bool:
        return bool(self.session) or self.path.is_dir()


def usual_folders(environ: Mapping[str, str], home: Path) -> list[Path]:
    """Return the folders in which the agents keep their logs, whether or not they exist."""

    def chosen(variable: str, default: Path) -> Path:
        if environ.get(variable):
            return Path(environ[variable]).expanduser()
        return default

    claude = [home / ".claude", chosen("XDG_CONFIG_HOME", home / ".config") / "claude"]
    codex = chosen("CODEX_HOME", home / ".codex")
    pi = chosen("PI_CODING_AGENT_DIR", home / ".pi" / "agent")
    return [
        *dict.fromkeys(chosen("CLAUDE_CONFIG_DIR", root) / "projects" for root in claude),
        codex / "sessions",
        codex / "archived_sessions",
        chosen("XDG_DATA_HOME", home / ".local" / "share") / "opencode",
        chosen("PI_CODING_AGENT_SESSION_DIR", pi / "sessions"),
    ]


def find_logs(paths: Iterable[Path], problems: list[str]) -> list[Log]:
    """Return the logs at or under these paths, oldest first, and add to `problems` what cannot be read.

    That order credits a reply to the log that first held it, and not to a later copy.
    """
    found: dict[Path, list[Log]] = {}
    for path in (file for given in paths for file in _candidates(given, problems)):
        try:
            found.setdefault(path.resolve(), logs_in(path))
        except OSError as error:
            problems.append(f"{path}: {error.strerror}")
        except UnreadableFile as error:
            problems.append(str(error))
    return sorted((log for logs in found.values() for log in logs), key=lambda log: (log.written, log.path))


def logs_in(path: Path) -> list[Log]:
    """Return the logs that one file holds. Raises UnreadableFile and OSError."""
    if str(path) == "-" or path.is_fifo():
        raise UnreadableFile(name_of(path), "a log is read more than once, which a pipe cannot be; name a file")
    status = path.stat()
    sessions = opencode.conversations_in(path) if _is_database(path) else [""]
    return [Log(path, session, status.st_size, status.st_mtime) for session in sessions]


def holds_logs(path: Path) -> bool:
    """Return whether this is a folder, a database or a zstd file, as only agents' logs are."""
    return path.is_dir() or path.suffix == ".zst" or _is_database(path)


def _is_database(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(opencode.DATABASE_START)) == opencode.DATABASE_START


def _candidates(path: Path, problems: list[str]) -> Iterator[Path]:
    """Yield the path itself if it is a file, and otherwise the files and folders under it that may be logs."""

    def note_problem(error: OSError) -> None:
        problems.append(f"{error.filename}: {error.strerror}")

    if not os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises in a closed folder)
        yield path
        return
    for root, folders, names in os.walk(path, onerror=note_problem):
        folder = Path(root)
        if folder.parent.parts[-2:] == ("storage", "message"):
            yield folder
        if folder.name == "opencode" and any(name.endswith(".db") for name in names):
            folders[:] = {"storage"}.intersection(folders)  # the others hold copies of the user's projects
        yield from (folder / name for name in names if _is_named_as_log(name))


def _is_named_as_log(name: str) -> bool:
    return name.endswith(_JSON_LINES_SUFFIXES) or (name.startswith("opencode") and name.endswith(".db"))
