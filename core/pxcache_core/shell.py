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
_PREFIXES = frozenset({"env", "time", "command", "do", "then", "else", "if", "{", "!"})
_RUNS_OTHERS = {
    *("xargs", "find", "fd", "sudo", "timeout", "nice", "ssh", "docker", "podman", "kubectl"),
    *("uv", "poetry", "pipenv", "conda", "pixi", "bundle", "npx", "wsl"),
}
_SHELLS = frozenset({"bash", "sh", "zsh"})
_SEPARATORS = frozenset({"&&", "||", ";", "|", "&", "\n", "(", ")"})
_EVERY_LINE = frozenset({"", "^", ".", ".*"})  # as grep's pattern
# The arguments with which a harmless program writes a file or runs another.
_ACTS = {
    "sed": re.compile(r"^-[a-zA-Z]{0,9}i|^--in-place|(?:^|[/;$\d])[gp]?[wW] "),
    "awk": re.compile(r"^-i|system ?\(|\| ?getline|[>|] ?\""),
    "find": re.compile(r"^-(?:delete|exec|ok|fprint|fls)"),
    "fd": re.compile(r"^-[a-zA-Z]{0,9}[xX]|^--exec"),
    "rg": re.compile(r"^--pre\b"),
    "xxd": re.compile(r"^-r"),
    **dict.fromkeys(("sort", "tree"), re.compile(r"^-[a-zA-Z]{0,9}o|^--output")),
    "git": re.compile(r"^--output"),
}
_INTERPRETER = re.compile(r"python[\d.]*|node|ruby|perl")
_READS_FILE = re.compile(r"\.read(?:lines|_text)?\(|readFile")
_TOKEN = re.compile(
    r"\\\n|#[^\n]*|\d?>&[\d-]|[\d&]?>\s{0,9}/dev/null|&&|\|\||&>>?|[;|&\n()]|\d?>>?|<<[<-]?|"
    r"""(?:"(?:[^"\\]|\\.)*+"?|'[^']*+'?|\\[^\n]|[^\s;|&()<>"'\\])++""",
    re.DOTALL,
)
_REDIRECTION = re.compile(r"([\d&]?)>>?")
_PATH = re.compile(r"[\w~./-]{1,300}\.\w{1,10}")
_MOST_CHARS = 20_000


@dataclass(frozen=True)
class Effects:
    prints_files: bool = False
    harmless: bool = True  # may be run again
    paths: tuple[str, ...] = ()


def effects(command: str, depth: int = 0) -> Effects:
    """When in doubt, a command prints files and is not harmless."""
    prints = len(command) > _MOST_CHARS
    harmless = not (prints or "`" in command or "$(" in command)
    paths: list[str] = []
    for tokens, piped in _simple_commands(command[:_MOST_CHARS]):
        program, *arguments = map(_unquoted, tokens)
        program = program.rpartition("/")[2].lower()
        redirected = {found[1] for token in tokens if (found := _REDIRECTION.fullmatch(token))}
        if program in _SHELLS and depth < 2 and len(arguments) > 1 and arguments[0].endswith("c"):
            own = effects(" ".join(arguments[1:]), depth + 1)
        else:
            own = _program_effects(program, arguments, piped)
        prints |= own.prints_files and redirected <= {"2"}
        harmless &= own.harmless and not redirected
        paths += own.paths
    return Effects(prints, harmless, tuple(paths))


def _program_effects(program: str, arguments: list[str], piped: bool) -> Effects:
    named = tuple(word for word in arguments if _PATH.fullmatch(word))
    acts = program in _ACTS and any(map(_ACTS[program].search, arguments))
    acts |= program == "uniq" and sum(not word.startswith("-") for word in arguments) > 1  # the second is its output
    harmless = program in _HARMLESS
    if program == "git":
        prints = not _GIT_PRINTS_FILES.isdisjoint(arguments)
        harmless = next((word for word in arguments if not word.startswith("-")), "") in _GIT_HARMLESS
    elif program in _RUNS_OTHERS:
        prints = any(word.partition(" ")[0] in _PRINTS_FILES for word in arguments)
    elif _PATH.fullmatch(program) and arguments[:1] and arguments[0] in _PRINTS_FILES:  # `< a.py cat`
        prints = True
    elif program in ("grep", "rg"):
        prints = not _EVERY_LINE.isdisjoint([word for word in arguments if not word.startswith("-")][:1])
    elif _INTERPRETER.fullmatch(program):
        prints = any(map(_READS_FILE.search, arguments))
    else:
        prints = program in _PRINTS_FILES and not acts and (bool(named) or not piped)
    return Effects(prints, harmless and not acts, named)


def _unquoted(token: str) -> str:
    return token[1:].removesuffix(token[0]) if token[0] in "\"'" else token


def _simple_commands(command: str) -> Iterator[tuple[list[str], bool]]:
    """Each command's tokens, and whether it reads from a pipe."""
    tokens: list[str] = []
    piped = False
    for token in _tokens(f"{command}\n"):
        if token in _SEPARATORS:
            if tokens:
                yield tokens, piped
            tokens, piped = [], token == "|"
        elif tokens or not (token in _PREFIXES or "=" in token):
            tokens.append(token)
    if tokens:  # a quote was left open
        yield tokens, piped


def _tokens(command: str) -> Iterator[str]:
    """Without comments, line continuations and the bodies of here-documents."""
    at, previous = 0, ""
    terminators: list[str] = []
    while found := _TOKEN.search(command, at):
        token, at = found[0], found.end()
        if previous in ("<<", "<<-"):
            terminators.append(token.strip("\"'\\"))
        while token == "\n" and terminators:
            at = _after_line(terminators.pop(0), command, at)
        if not token.startswith(("#", "\\\n")):
            yield token
        previous = token


def _after_line(wanted: str, text: str, at: int) -> int:
    while (end := text.find("\n", at)) >= 0:
        line, at = text[at:end], end + 1
        if line.strip() == wanted:
            break
    return at
