"""Gathers the text of files, folders and standard input into one document."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pxcache_addon.files.folders import IgnoreRules, list_folder, repository_of, rules_above
from pxcache_addon.files.reading import UnreadableFile, name_of, read_text
from pxcache_addon.files.redaction import is_secret_file

_GENERATED = frozenset({"__pycache__", "node_modules"})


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
        folder = path.resolve()
        for found in sorted(_contents(folder)):
            if not found.is_relative_to(without):
                _add_found(sources, path, found.relative_to(folder))
    return sources


def _contents(folder: Path) -> list[Path]:
    """Return what to take from a folder. One that its repository ignores was still named, so it is taken."""
    if repository_of(folder):
        try:
            found = list(_walk(folder, rules_above(folder), in_repository=True))
        except OSError as error:
            raise UnreadableFile(folder, f"its ignore rules cannot be read ({error.strerror})") from error
        if found:
            return found
    return list(_walk(folder, (), in_repository=False))


def _walk(folder: Path, rules: tuple[IgnoreRules, ...], *, in_repository: bool) -> Iterator[Path]:
    """Yield the files and links under a folder, and the folders that are not entered."""
    try:
        listing = list_folder(folder, rules)
    except OSError:
        yield folder
        return

    def taken(names: list[str]) -> list[Path]:
        return [folder / name for name in names if in_repository or not (name.startswith(".") or name in _GENERATED)]

    yield from taken(listing.files + listing.links)
    for path in taken(listing.folders):
        if in_repository and repository_of(path) == path:
            yield path
        else:
            yield from _walk(path, listing.rules, in_repository=in_repository)


def _add_found(sources: Sources, named: Path, relative: Path) -> None:
    path = named / relative
    if any(map(is_secret_file, relative.parts)):
        sources.left_out.append(f"{path}: its name suggests secrets")
    elif path.is_symlink():
        sources.left_out.append(f"{path}: a link")
    elif os.path.lexists(path / ".git"):
        sources.left_out.append(f"{path}: a repository of its own; name it to take it")
    elif path.is_dir():
        sources.left_out.append(f"{path}: it or its ignore rules cannot be read")
    else:
        try:
            sources.texts[os.fsencode(path.as_posix()).decode(errors="replace")] = read_text(path.absolute())
        except UnreadableFile as error:
            sources.left_out.append(str(error).replace(str(path.absolute()), str(path), 1))
