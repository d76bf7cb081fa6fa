"""What a shell command does to files, as far as its text tells."""

import re
from base64 import b64decode
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import dropwhile

_PRINTS_FILES = {
    *("cat", "head", "tail", "sed", "awk", "nl", "less", "more", "bat"),
    *("type", "get-content", "gc", "tac", "pr", "diff", "xxd", "jq"),
    *("batcat", "zcat", "od", "hexdump", "yq", "colordiff", "sdiff", "difft", "fc", "compare-object"),
}
_HARMLESS = _PRINTS_FILES | {
    *("cd", "ls", "pwd", "echo", "printf", "wc", "grep", "egrep", "rg", "find", "fd"),
    *("tree", "stat", "file", "which", "sort", "uniq", "cut", "tr", "du", "true"),
    *("dir", "get-childitem", "set-location", "select-object", "select-string", "out-string", "findstr"),
}
_GIT_PRINTS_FILES = frozenset(
    {"show", "diff", "blame", "annotate", "cat-file", "range-diff", "diff-tree", "diff-index", "diff-files"}
)
_GIT_HISTORY = frozenset({"log", "whatchanged", "reflog", "stash", "format-patch", "status"})
_GIT_WITH_PATCH = re.compile(r"-[a-z]{0,3}p|-u$|-[LU]|-vv?$|--(?:patch|unified|word-diff|cc$|stdout|verbose)")
_OTHER_VCS = frozenset({"gh", "glab", "hg", "svn", "jj", "sl", "bzr", "fossil", "p4"})
_VCS_PRINTS_FILES = re.compile(r"(?:diff|cat|show|export|blame|annotate|print|gist|-p|--patch|--diff)$|.*/contents/")
_FILE_ADDRESS = re.compile(r"\.(?:diff|patch)$|//raw\.|/raw/")
_GIT_HARMLESS = _GIT_PRINTS_FILES | {"log", "status", "grep", "ls-files"}
_PREFIXES = frozenset({"time", "command", "do", "then", "else", "if", "{", "}", "!"})
_RUNS_OTHERS = {
    *("xargs", "find", "fd", "sudo", "timeout", "nice", "ssh", "docker", "podman", "kubectl"),
    *("uv", "poetry", "pipenv", "conda", "pixi", "bundle", "npx", "wsl"),
    *("env", "nohup", "stdbuf", "exec", "eval", "doas", "su", "busybox", "chroot", "nix", "nix-shell", "direnv"),
    *("mise", "micromamba", "mamba", "vagrant", "adb", "rtk", "invoke-command", "invoke-expression"),
}
# Each shell, and the option that a command follows.
_SHELLS = {
    **dict.fromkeys(
        ("bash", "sh", "zsh", "dash", "ash", "ksh", "fish"), re.compile(r"-[a-z]{0,9}c[a-z]{0,9}|--command")
    ),
    **dict.fromkeys(
        ("powershell", "pwsh"), re.compile(r"[-/](?:c|com(?:mand)?|(e|ec|enc|encodedcommand))", re.IGNORECASE)
    ),
    "cmd": re.compile(r"(?:/\w){0,4}//?[ck]", re.IGNORECASE),
}
_MAY_PRINT_FILES = {*_PRINTS_FILES, *_SHELLS, *_OTHER_VCS, "git", "python", "python3", "node"}
_SHOWING_VERBS = frozenset({"read", "view", "show", "print", "cat"})
_DEEPEST = 4  # commands inside commands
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
_INTERPRETER = re.compile(r"python[\d.]*|py|node|bun|deno|ruby|perl|php")
_READS_FILE = re.compile(r"\.read(?:lines|_text)?\(|read(?:Text)?File|File\.read|file_get_contents")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"?|'([^']*+)'?|\\([ '"])""", re.DOTALL)
_TOKEN = re.compile(
    r"\\\n|#[^\n]*|\d?>&[\d-]|[\d&]?>\s{0,9}/dev/null|&&|\|\||&>>?|[;|&\n()]|\d?>>?|<<[<-]?|"
    r"""(?:"(?:[^"\\]|\\.)*+"?|'[^']*+'?|\\[^\n]|[^\s;|&()<>"'\\])++""",
    re.DOTALL,
)
_REDIRECTION = re.compile(r"([\d&]?)>>?")
_PATH = re.compile(r"(?:[A-Za-z]:)?[\w~./\\-]{1,300}\.\w{1,10}")
_MOST_CHARS = 20_000


@dataclass(frozen=True)
class Effects:
    prints_files: bool = False
    harmless: bool = True  # may be run again
    paths: tuple[str, ...] = ()


def effects(command: str, depth: int = 0) -> Effects:
    """Return what `command` does. When in doubt, a command prints files and is not harmless."""
    if depth > _DEEPEST:
        return Effects(prints_files=True, harmless=False)
    prints = len(command) > _MOST_CHARS
    harmless = not (prints or "`" in command or "$(" in command)
    paths: list[str] = []
    for tokens, piped in _simple_commands(command[:_MOST_CHARS]):
        program, *arguments = map(_unquoted, tokens)
        redirected = {found[1] for token in tokens if (found := _REDIRECTION.fullmatch(token))}
        own = _program_effects(program_name(program), arguments, piped, depth)
        prints |= own.prints_files and redirected <= {"2"}
        harmless &= own.harmless and not redirected
        paths += own.paths
    return Effects(prints, harmless, tuple(paths))


def simple_commands(command: str, depth: int = 0) -> Iterator[list[str]]:
    """Yield the words of each program that `command` runs, without their quotes. It looks into `bash -c`."""
    for tokens, _ in _simple_commands(command[:_MOST_CHARS]):
        words = list(map(_unquoted, tokens))
        program = program_name(words[0])
        inner = _shell_command(program, words[1:]) if program in _SHELLS and depth < _DEEPEST else None
        if inner is None:
            yield words
        else:
            yield from simple_commands(inner, depth + 1)


def is_redirection(word: str) -> bool:
    """Return whether one of those words directs the output, as `2>&1` does."""
    return ">" in word


def command_line(words: Sequence[str]) -> str:
    """Return the command that runs a list of arguments. Only a word that holds a space is quoted."""
    if len(words) == 1:
        return words[0]
    return " ".join("'" + word.replace("'", "'\\''") + "'" if re.search(r"\s", word) else word for word in words)


def program_name(program: str) -> str:
    """Return a program's name in lower case, without its folder or `.exe`."""
    return re.split(r"[/\\]", program)[-1].lower().strip("{}").removesuffix(".exe")


def _shell_command(shell: str, arguments: list[str]) -> str | None:
    """Return the command that a shell is given among its arguments, if it is given one."""
    for at, word in enumerate(arguments):
        if option := _SHELLS[shell].fullmatch(word):
            command = " ".join(dropwhile(lambda word: word.startswith("-"), arguments[at + 1 :]))
            try:
                return b64decode(command).decode("utf-16-le") if option.lastindex else command
            except ValueError:
                return None
    return None


def _command_within(arguments: list[str]) -> str:
    """Return the command that a program such as `sudo` or `docker` is asked to run, if it may print files."""
    for at, word in enumerate(arguments):
        if program_name(word) in _MAY_PRINT_FILES:
            return command_line(arguments[at:])
    return "\n".join(word for word in arguments if " " in word)


def _program_effects(program: str, arguments: list[str], piped: bool, depth: int) -> Effects:
    if program in _SHELLS and (command := _shell_command(program, arguments)) is not None:
        return effects(command, depth + 1)
    if program == "env" and (words := list(dropwhile(lambda word: "=" in word, arguments))) and words[0][:1] != "-":
        return effects(command_line(words), depth + 1)
    named = tuple(word for word in arguments if _PATH.fullmatch(word))
    acts = program in _ACTS and any(map(_ACTS[program].search, arguments))
    acts |= program == "uniq" and sum(not word.startswith("-") for word in arguments) > 1  # the second is its output
    harmless = program in _HARMLESS
    if program == "git":
        with_patch = not _GIT_HISTORY.isdisjoint(arguments) and any(map(_GIT_WITH_PATCH.match, arguments))
        prints = with_patch or not _GIT_PRINTS_FILES.isdisjoint(arguments)
        harmless = next((word for word in arguments if not word.startswith("-")), "") in _GIT_HARMLESS
    elif program in _OTHER_VCS:
        prints = any(map(_VCS_PRINTS_FILES.match, arguments))
        harmless = arguments[:1] in (["diff"], ["cat"]) or arguments[:2] in (["pr", "diff"], ["mr", "diff"])
    elif program in ("curl", "wget"):
        prints = any(map(_FILE_ADDRESS.search, arguments))
    elif named and arguments[0] in _SHOWING_VERBS and program not in _HARMLESS:  # such as `rtk read a.py`
        prints = True
    elif program in _RUNS_OTHERS or program in _SHELLS:
        prints = effects(_command_within(arguments), depth + 1).prints_files
    elif program.startswith("$") and arguments[:1] == ["="]:  # PowerShell's `$lines = Get-Content a.py`
        prints = effects(command_line(arguments[1:]), depth + 1).prints_files
    elif _PATH.fullmatch(program) and arguments[:1] and arguments[0] in _PRINTS_FILES:  # `< a.py cat`
        prints = True
    elif program in ("grep", "rg"):
        prints = not _EVERY_LINE.isdisjoint([word for word in arguments if not word.startswith("-")][:1])
    elif _INTERPRETER.fullmatch(program):
        prints = any(map(_READS_FILE.search, arguments))
    else:
        prints = program in _PRINTS_FILES and not acts and (bool(named) or not piped)
        prints |= "file]::readall" in program  # PowerShell's `[IO.File]::ReadAllText(...)`
    return Effects(prints, harmless and not acts, named)


def _unquoted(token: str) -> str:
    return _QUOTED.sub(lambda part: (part[1] or "").replace('\\"', '"') or part[2] or part[3] or "", token)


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
