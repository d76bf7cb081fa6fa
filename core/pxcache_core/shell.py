"""What a shell command does to files, as far as its text tells."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_PRINTS_FILES = {
    *("cat", "head", "tail", "sed", "awk", "nl", "less", "more", "bat"),
    *("type", "get-content", "gc", "tac", "pr", "diff", "xxd", "jq"),
}
_HARMLESS = _PRINTS_FILES | {
    *("cd", "ls", "pwd", "echo", "printf", "wc", "grep", "egrep", "rg", "find", "fd"),
    *("tree", "stat", "file", "which", "sort", "uniq", "cut", "tr", "du", "true"),
}
_GIT_PRINTS_FILES = frozenset({"show", "diff", "blame", "cat-file"})
_GIT_HARMLESS = _GIT_PRINTS_FILES | {"log", "status", "grep", "ls-files"}
_PREFIXES = frozenset({"sudo", "env", "time", "command", "do", "then", "else", "if", "{", "!"})
_SHELLS = frozenset({"bash", "sh", "zsh"})
_CHANGES_FILES = re.compile(r"-i|--in-place|-delete$|-exec|-ok$")
_TOKEN = re.compile(r"""\d?>&\d|\d?>\s{0,9}/dev/null|&&|\|\||[;|&\n()]|\d?>>?|<<-?|"[^"]*"?|'[^']*'?|[^\s;|&()<>"']+""")
_PATH = re.compile(r"[\w~./-]{1,300}\.\w{1,10}")
_MOST_CHARS = 20_000


@dataclass(frozen=True)
class Effects:
    prints_files: bool = False
    harmless: bool = True  # may be run again
    paths: tuple[str, ...] = ()


def effects(command: str, depth: int = 0) -> Effects:
    prints, harmless = len(command) > _MOST_CHARS, len(command) <= _MOST_CHARS and "`" not in command
    paths: list[str] = []
    for words, piped in _simple_commands(command[:_MOST_CHARS]):
        program, arguments = words[0].rpartition("/")[2].lower(), words[1:]
        if program in _SHELLS and depth < 2 and len(arguments) > 1 and arguments[0].endswith("c"):
            inner = effects(" ".join(arguments[1:]), depth + 1)
            prints, harmless = prints or inner.prints_files, harmless and inner.harmless
            paths += inner.paths
            continue
        named = [word for word in arguments if _PATH.fullmatch(word)]
        paths += named
        writes = any(word.endswith(">") for word in words)
        writes |= program in ("sed", "awk", "find") and any(map(_CHANGES_FILES.match, arguments))
        if program == "git":
            prints |= not _GIT_PRINTS_FILES.isdisjoint(arguments)
            harmless &= not writes and next((a for a in arguments if not a.startswith("-")), "") in _GIT_HARMLESS
        else:
            prints |= program in _PRINTS_FILES and not writes and (bool(named) or not piped)
            prints |= program in ("xargs", "find") and not _PRINTS_FILES.isdisjoint(arguments)
            harmless &= program in _HARMLESS and not writes
    return Effects(prints, harmless, tuple(paths))


def _simple_commands(command: str) -> Iterator[tuple[list[str], bool]]:
    """Each command's words, and whether it reads from a pipe. Here-documents are skipped."""
    words: list[str] = []
    piped = False
    for token in [*_TOKEN.findall(command), "\n"] if "<<" not in command else _without_documents(command):
        if token in ("&&", "||", ";", "|", "&", "\n", "(", ")"):
            if words:
                yield words, piped
            words, piped = [], token == "|"
        elif words or not (token in _PREFIXES or "=" in token):
            words.append(token.strip("\"'"))


def _without_documents(command: str) -> list[str]:
    tokens: list[str] = []
    terminator = None
    for line in command.split("\n"):
        if terminator is not None:
            terminator = None if line.strip() == terminator else terminator
            continue
        own = _TOKEN.findall(line)
        opened = next((at for at, token in enumerate(own[:-1]) if token.startswith("<<")), None)
        terminator = None if opened is None else own[opened + 1].strip("\"'")
        tokens += [*own, "\n"]
    return tokens
