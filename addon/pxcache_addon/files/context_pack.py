"""Builds the context pack: a bounded summary of a workspace, with its tree, key config files and README.

The same files always give the same text.
"""

import math
import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from pxcache_addon.files.folders import MOST_ENTRIES, FolderListing, list_folder, rules_above
from pxcache_addon.files.reading import UnreadableFile, text_stream
from pxcache_addon.files.redaction import redact

_MAX_FOLDERS = 200
_MAX_DEPTH = 4
_MAX_ENTRIES_SHOWN = 40
_MAX_CHARS_READ = 1 << 16
_MAX_EXCERPT_CHARS = 3000
_FRESH_FOR_S = 60

_README = re.compile(r"readme(\.(md|markdown|rst|txt|adoc))?", re.IGNORECASE)
_CONFIG_FILES = (
    "pyproject.toml",
    "package.json",
    "Cargo.toml",
    "go.mod",
    "pom.xml",
    "build.gradle",
    "build.gradle.kts",
    "Gemfile",
    "composer.json",
    "mix.exs",
    "Package.swift",
    "CMakeLists.txt",
    "setup.cfg",
    "requirements.txt",
    "tsconfig.json",
    "Makefile",
    "justfile",
    "Dockerfile",
)
_CUT = "[...]"


class RecentPack:
    """Caches a folder's summary for a minute, since an agent may open many conversations at once."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._built = -math.inf
        self._text = ""

    def __call__(self) -> str:
        if time.monotonic() - self._built > _FRESH_FOR_S:
            self._text = build_pack(self._folder)
            self._built = time.monotonic()
        return self._text


def build_pack(folder: Path, max_chars: int = 12_000) -> str:
    """Summarise `folder` in at most `max_chars`, without ignored files, links or secrets. Raises `UnreadableFile`."""
    try:
        root = list_folder(folder.resolve(), rules_above(folder.resolve()))
    except OSError as error:
        raise UnreadableFile(folder, f"cannot be read as a folder ({error.strerror})") from error
    pack = f"Summary of the workspace {_shown(root.path.name)}, as it was when this conversation began.\n"
    pack += _section("Tree", _tree(root, max_chars), (max_chars - len(pack)) * 2 // 5)
    names = [name for name in _CONFIG_FILES if name in root.files]
    names += [name for name in root.files if _README.fullmatch(name)][:1]
    for index, name in enumerate(names):
        share = (max_chars - len(pack)) // (len(names) - index)
        with suppress(OSError):
            pack += _section(name, _first_lines(root.path / name), min(share, _MAX_EXCERPT_CHARS))
    return pack if len(pack) <= max_chars else ""


def _first_lines(path: Path) -> list[str]:
    """Return the whole lines at the start of a file, with its secrets hidden. A binary file has none."""
    with path.open("rb") as stream:
        text = text_stream(stream).read(_MAX_CHARS_READ)
    if "\0" in text:
        return []
    if len(text) == _MAX_CHARS_READ:
        text = text.rpartition("\n")[0]
    return redact(text).strip().split("\n")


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


def _tree(root: FolderListing, max_chars: int) -> list[str]:
    """Return a line per folder, shallowest first, so that a cut drops the deepest."""
    lines = []
    for folder in islice(_walk(root), _MAX_FOLDERS):
        names = [f"{name}/" for name in folder.folders] + folder.files
        shown = [_shown(name) for name in names[:_MAX_ENTRIES_SHOWN]]
        if folder.is_too_large:
            shown.append(f"(over {MOST_ENTRIES} entries)")
        elif len(names) > len(shown):
            shown.append(f"({len(names) - len(shown)} more)")
        if shown:
            lines.append(f"{_shown(folder.path.relative_to(root.path).as_posix())}/: {', '.join(shown)}")
            max_chars -= len(lines[-1])
        if max_chars < 0:
            break
    return lines


def _walk(root: FolderListing) -> Iterator[FolderListing]:
    yield root
    waiting = deque([(root, 1)])
    while waiting:
        parent, depth = waiting.popleft()
        for name in parent.folders[:_MAX_ENTRIES_SHOWN]:
            try:
                folder = list_folder(parent.path / name, parent.rules)
            except OSError:
                continue  # Without its ignore rules, nothing in a folder is known to be fit to show.
            yield folder
            if depth < _MAX_DEPTH:
                waiting.append((folder, depth + 1))


def _shown(name: str) -> str:
    return name if name.isprintable() else ascii(name)
