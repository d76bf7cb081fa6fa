"""A deterministic, bounded summary of a workspace: its tree, key config files and the start of its README."""

import math
import os
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from pathspec import GitIgnoreSpec

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.files.redaction import is_secret_file, redact
from pxcache_addon.workspace.files.text import read_excerpt

_MAX_FOLDERS = 200
_MAX_DEPTH = 4
_MAX_ENTRIES_READ = 2000
_MAX_ENTRIES_SHOWN = 40
_MAX_FILE_BYTES = 1 << 16
_MAX_EXCERPT_CHARS = 3000
_FRESH_FOR_S = 60

_NEVER_SHOWN = {".git", ".hg", ".svn", ".DS_Store", ".venv", "__pycache__", "node_modules"}
_README = re.compile(r"readme(\.(md|markdown|rst|txt|adoc))?", re.IGNORECASE)
_CONFIG_FILES = (
    *("pyproject.toml", "package.json", "Cargo.toml", "go.mod", "pom.xml", "build.gradle", "build.gradle.kts"),
    *("Gemfile", "composer.json", "mix.exs", "Package.swift", "CMakeLists.txt", "setup.cfg", "requirements.txt"),
    *("tsconfig.json", "Makefile", "justfile", "Dockerfile"),
)
_CUT = "[...]"


@dataclass(frozen=True)
class _IgnoreFile:
    base: Path
    spec: GitIgnoreSpec


@dataclass(frozen=True)
class _Folder:
    path: Path
    files: list[str]
    folders: list[str]
    ignore_files: tuple[_IgnoreFile, ...]
    is_too_large: bool = False


class RecentPack:
    """Caches a folder's summary for a minute, since an agent may open many conversations at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._built, self._text = -math.inf, ""

    def __call__(self) -> str:
        if time.monotonic() - self._built > _FRESH_FOR_S:
            self._text, self._built = build_pack(self._folder), time.monotonic()
        return self._text


def build_pack(folder: Path, max_chars: int = 12_000) -> str:
    """Summarise `folder` in at most `max_chars`, without ignored files, links or secrets. Raises `UnreadableFile`."""
    try:
        root = _list(folder.resolve(), _inherited_ignore_files(folder.resolve()))
    except OSError as error:
        raise UnreadableFile(folder, f"cannot be read as a folder ({error.strerror})") from error
    pack = f"Summary of the workspace {_shown(root.path.name)}, as it was when this conversation began.\n"
    pack += _section("Tree", _tree(root, max_chars), (max_chars - len(pack)) * 2 // 5)
    names = [name for name in _CONFIG_FILES if name in root.files]
    names += [name for name in root.files if _README.fullmatch(name)][:1]
    for index, name in enumerate(names):
        share = (max_chars - len(pack)) // (len(names) - index)
        with suppress(UnreadableFile):
            text = read_excerpt(root.path / name, _MAX_FILE_BYTES)
            if "\0" not in text:
                pack += _section(name, redact(text).strip().split("\n"), min(share, _MAX_EXCERPT_CHARS))
    return pack if len(pack) <= max_chars else ""


def _section(title: str, lines: list[str], room: int) -> str:
    """Return titled lines in at most `room` characters, marking any cut."""
    heading = f"\n--- {title} ---\n"
    text = "\n".join(lines)
    room -= len(heading) + len("\n")
    if len(text) > room:
        start = text[: max(0, room - len(_CUT))]
        start = start[: start.rfind("\n") + 1] or start
        text = start and start + _CUT
    return f"{heading}{text}\n" if text else ""


def _tree(root: _Folder, max_chars: int) -> list[str]:
    """Return a line per folder, shallowest first, so that a cut drops the deepest."""
    lines = []
    for folder in islice(_walk(root), _MAX_FOLDERS):
        names = [f"{name}/" for name in folder.folders] + folder.files
        shown = [_shown(name) for name in names[:_MAX_ENTRIES_SHOWN]]
        if folder.is_too_large:
            shown.append(f"(over {_MAX_ENTRIES_READ} entries)")
        elif len(names) > len(shown):
            shown.append(f"({len(names) - len(shown)} more)")
        if shown:
            lines.append(f"{_shown(folder.path.relative_to(root.path).as_posix())}/: {', '.join(shown)}")
            max_chars -= len(lines[-1])
        if max_chars < 0:
            break
    return lines


def _walk(root: _Folder) -> Iterator[_Folder]:
    yield root
    waiting = deque([(root, 1)])
    while waiting:
        parent, depth = waiting.popleft()
        for name in parent.folders[:_MAX_ENTRIES_SHOWN]:
            try:
                folder = _list(parent.path / name, parent.ignore_files)
            except (OSError, UnreadableFile):
                continue  # Without its ignore rules, nothing in a folder is known to be fit to show.
            yield folder
            if depth < _MAX_DEPTH:
                waiting.append((folder, depth + 1))


def _list(path: Path, inherited: tuple[_IgnoreFile, ...]) -> _Folder:
    ignore_files = inherited + _own_ignore_files(path)
    with os.scandir(path) as scan:
        entries = list(islice(scan, _MAX_ENTRIES_READ + 1))
    if len(entries) > _MAX_ENTRIES_READ:
        # Which entries come first is up to the file system, so none is shown.
        return _Folder(path, [], [], ignore_files, is_too_large=True)
    files, folders = [], []
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.name in _NEVER_SHOWN or is_secret_file(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False) and not _is_ignored(path / entry.name, "/", ignore_files):
            folders.append(entry.name)
        elif entry.is_file(follow_symlinks=False) and not _is_ignored(path / entry.name, "", ignore_files):
            files.append(entry.name)
    return _Folder(path, files, folders, ignore_files)


def _is_ignored(path: Path, suffix: str, ignore_files: tuple[_IgnoreFile, ...]) -> bool:
    """Apply the nearest ignore file with a matching rule, as git does."""
    for ignore_file in reversed(ignore_files):
        verdict = ignore_file.spec.check_file(path.relative_to(ignore_file.base).as_posix() + suffix).include
        if verdict is not None:
            return verdict
    return False


def _inherited_ignore_files(folder: Path) -> tuple[_IgnoreFile, ...]:
    """Return the ignore files of parent folders in the same repository."""
    lineage = (folder, *folder.parents)
    top = next((height for height, path in enumerate(lineage) if (path / ".git").exists()), 0)
    return tuple(found for parent in lineage[top:0:-1] for found in _own_ignore_files(parent))


def _own_ignore_files(folder: Path) -> tuple[_IgnoreFile, ...]:
    paths = (folder / ".git" / "info" / "exclude", folder / ".gitignore")
    return tuple(_IgnoreFile(folder, _read_rules(path)) for path in paths if path.is_file() and not path.is_symlink())


def _read_rules(path: Path) -> GitIgnoreSpec:
    rules = []
    for line in read_excerpt(path, _MAX_FILE_BYTES).split("\n"):
        with suppress(ValueError, re.error):  # git passes over a rule that it cannot parse.
            GitIgnoreSpec.from_lines([line])
            rules.append(line)
    return GitIgnoreSpec.from_lines(rules)


def _shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)
