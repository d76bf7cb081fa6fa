"""Lists a workspace's folders for the context pack, without links, secrets or what git's ignore rules leave out.

A request waits for the pack, so the rules are applied here, one folder at a time. `git ls-files` cannot stop early in
a huge tree, and applies no rules outside a repository.
"""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from pxcache_addon.files.reading import text_stream
from pxcache_addon.files.redaction import is_secret_file

MOST_ENTRIES = 2000  # of a folder that is listed

_NEVER_LISTED = {".git", ".hg", ".svn", ".DS_Store", ".venv", "__pycache__", "node_modules"}


@dataclass(frozen=True)
class IgnoreRules:
    base: Path  # the folder that the patterns are relative to
    spec: GitIgnoreSpec


@dataclass
class FolderListing:
    """The names in one folder that are not ignored, in order."""

    path: Path
    rules: tuple[IgnoreRules, ...]  # those that hold in it, the nearest last
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    is_too_large: bool = False


def list_folder(path: Path, inherited: tuple[IgnoreRules, ...]) -> FolderListing:
    """List a folder under its own ignore rules and the inherited ones. Raises OSError, also for unreadable rules."""
    listing = FolderListing(path, inherited + _rules_in(path))
    with os.scandir(path) as scan:
        entries = list(islice(scan, MOST_ENTRIES + 1))
    if len(entries) > MOST_ENTRIES:
        listing.is_too_large = True  # Which entries come first is up to the file system, so none is listed.
        return listing
    # Each rule file matches paths that start at its own folder.
    rules = [(_prefix(path, each.base), each.spec) for each in reversed(listing.rules)]
    for entry in sorted(entries, key=lambda entry: entry.name):
        if entry.name in _NEVER_LISTED or is_secret_file(entry.name):
            continue
        if entry.is_dir(follow_symlinks=False) and not _is_ignored(f"{entry.name}/", rules):
            listing.folders.append(entry.name)
        elif entry.is_file(follow_symlinks=False) and not _is_ignored(entry.name, rules):
            listing.files.append(entry.name)
    return listing


def rules_above(folder: Path) -> tuple[IgnoreRules, ...]:
    """Return the rules that a resolved folder inherits in its repository: the user's own, and its parents'."""
    top = next((path for path in (folder, *folder.parents) if os.path.lexists(path / ".git")), None)
    if top is None:
        return ()
    parents = [parent for parent in reversed(folder.parents) if parent.is_relative_to(top)]
    users_file = _users_ignore_file(top)
    users = [_read_rules(users_file, top)] if users_file.is_file() else []
    return (*users, *(rules for parent in parents for rules in _rules_in(parent)))


def _users_ignore_file(repository: Path) -> Path:
    git = shutil.which("git")
    if git:
        command = [git, "config", "--path", "core.excludesFile"]
        named = subprocess.run(command, cwd=repository, capture_output=True, check=False).stdout.strip()
        if named:
            return repository / os.fsdecode(named)
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "git", "ignore")  # noqa: PTH111


def _rules_in(folder: Path) -> tuple[IgnoreRules, ...]:
    paths = (folder / ".git" / "info" / "exclude", folder / ".gitignore")
    return tuple(_read_rules(path, folder) for path in paths if path.is_file() and not path.is_symlink())


def _read_rules(path: Path, base: Path) -> IgnoreRules:
    patterns: list[Any] = []
    with path.open("rb") as stream:
        lines = text_stream(stream).read().split("\n")
    for line in lines:
        with suppress(ValueError, re.error):  # git passes over a rule that it cannot parse.
            patterns += GitIgnoreSpec.from_lines([line]).patterns
    return IgnoreRules(base, GitIgnoreSpec(patterns))


def _prefix(folder: Path, base: Path) -> str:
    return "".join(f"{part}/" for part in folder.relative_to(base).parts)


def _is_ignored(name: str, nearest_first: list[tuple[str, GitIgnoreSpec]]) -> bool:
    """Apply the nearest file of rules that has a matching one, as git does."""
    for prefix, spec in nearest_first:
        verdict = spec.check_file(prefix + name).include
        if verdict is not None:
            return verdict
    return False
