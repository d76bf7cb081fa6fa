"""Gathers the text of files, folders and standard input into one document."""

import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pxcache_addon.files.reading import UnreadableFile, name_of, read_text
from pxcache_addon.files.redaction import is_secret_file

_GENERATED = frozenset({"__pycache__", "node_modules"})
_LIST_FILES = ("-c", "core.fsmonitor=false", "ls-files", "-z", "--cached", "--others", "--exclude-standard")


@dataclass
class Sources:
    texts: dict[str, str] = field(default_factory=dict)  # by name
    left_out: list[str] = field(default_factory=list)  # each with its reason
    is_titled: bool = False

    @property
    def document(self) -> str:
        if not self.is_titled:
            return "".join(self.texts.values())
        return "\n\n".join(f"==> {name} <==\n{text.rstrip()}" for name, text in self.texts.items())


def gather(paths: Sequence[Path], *, without: Path) -> Sources:
    """Read files and folders, leaving out the folder `without`. Raises UnreadableFile for a bad named file."""
    sources = Sources(is_titled=len(paths) > 1)
    without = without.resolve()
    for path in paths:
        if str(path) == "-" or not path.is_dir():
            sources.texts[name_of(path)] = read_text(path)
            continue
        sources.is_titled = True
        for relative in sorted(_known_to_git(path) or _visible(path)):
            if not (path / relative).resolve().is_relative_to(without):
                _add_found(sources, path / relative, relative)
    return sources


def _known_to_git(folder: Path) -> set[Path]:
    """Return the files that git tracks or does not ignore. Outside a repository there are none."""
    git = shutil.which("git")
    if git is None:
        return set()
    listing = subprocess.run([git, *_LIST_FILES], cwd=folder, capture_output=True, check=False).stdout
    return {Path(os.fsdecode(name)) for name in listing.split(b"\0") if name}


def _visible(folder: Path) -> Iterator[Path]:
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".") and name not in _GENERATED]
        yield from (Path(parent, name).relative_to(folder) for name in files if not name.startswith("."))


def _add_found(sources: Sources, path: Path, relative: Path) -> None:
    if any(map(is_secret_file, relative.parts)):
        sources.left_out.append(f"{path}: its name suggests secrets")
    elif path.is_symlink():
        sources.left_out.append(f"{path}: a link")
    elif path.is_dir():
        sources.left_out.append(f"{path}: a repository of its own; name it to take it")
    elif path.is_file():
        try:
            sources.texts[os.fsencode(path.as_posix()).decode(errors="replace")] = read_text(path.absolute())
        except UnreadableFile as error:
            sources.left_out.append(str(error).replace(str(path.absolute()), str(path), 1))
