"""Tells from a shell command what the agent wants of it: a log, the matches of a search, or text that was hidden."""

import re
from collections.abc import Iterator

from pxcache_core.agents import shell

RECALL = "pxcache recall"

_BUILD_TOOLS = frozenset(
    {"make", "gmake", "ninja", "cmake", "meson", "bazel", "msbuild", "xcodebuild", "mvn", "mvnw", "gradle", "gradlew"}
    | {"sbt", "tsc", "webpack", "pytest", "unittest", "tox", "nox", "jest", "vitest", "mocha", "ava", "rspec"}
    | {"phpunit", "ctest", "nextest", "gotestsum", "bats", "prove", "clippy"}
)
_BUILD_WORDS = frozenset(
    {"test", "tests", "spec", "specs", "check", "lint", "verify", "ci", "build", "compile", "install", "setup"}
)
_INSTALL_VERBS = frozenset({"i", "add", "get", "sync", "update", "upgrade", "fetch", "pull", "download", "restore"})
# Programs whose arguments say what they do, as in `npm test`, `sh build.sh` and `sudo apt-get install`.
_LAUNCHERS = re.compile(
    r"npm|npx|pnpm|yarn|bunx?|deno|node|turbo|nx|python[\d.]*|py|pip[\d.]*|pipx|uvx?|poetry|pipenv|hatch|pdm|conda"
    r"|(?:micro)?mamba|pixi|cargo|go|dotnet|swift|mix|zig|flutter|dart|composer|php|gem|bundle|rake|rails|ruby|cabal"
    r"|stack|apt|apt-get|dnf|yum|apk|brew|docker|podman|mise|just|task|sudo|env|timeout|nice|nohup|rtk|(?:ba|z)?sh"
)
# Programs that add nothing to a log that the agent could be waiting for.
_QUIET = frozenset(
    {"cd", "pushd", "popd", "export", "unset", "set", "source", ".", "echo", "printf", "true", "sleep", "exit"}
    | {"rm", "mkdir", "cp", "touch", "chmod", "tee", "head", "tail", "cat"}
)
_SEARCHERS = frozenset({"grep", "egrep", "fgrep", "zgrep", "rg", "ag", "ack", "findstr", "select-string"})
_SCRIPTED_SEARCHERS = frozenset({"sed", "awk"})
_PATTERN_IN_SCRIPT = re.compile(r"/((?:[^/\\]|\\.)+)/")
_PATTERN_OPTIONS = ("-e", "--regexp", "-pattern")
_OPTION_WITH_VALUE = re.compile(
    r"-[ABCmgtTfdjM]|--(?:(?:after-|before-)?context|max-(?:count|depth|columns)|i?glob|type|include|exclude(?:-dir)?)"
)
_RECALL = re.compile(rf"(?:echo (?:-\w+ )?)?{RECALL} (.+)")


def makes_log(command: str) -> bool:
    """Return whether a command tests, builds or installs, and prints nothing else that the agent may have wanted."""
    commands = [words for words in shell.simple_commands(command) if shell.program_name(words[0]) not in _QUIET]
    return bool(commands) and all(map(_builds, commands)) and not search_patterns(command)


def _builds(words: list[str]) -> bool:
    program = shell.program_name(words[0])
    arguments = [word for word in words[1:] if " " not in word]
    if program == "gh":
        return arguments[:2] in (["run", "view"], ["run", "watch"])
    if not _LAUNCHERS.fullmatch(program):
        return _names_build(program)
    if not arguments:
        return program in ("yarn", "bundle")  # alone, they install
    return any(word in _INSTALL_VERBS or _names_build(shell.program_name(word)) for word in arguments)


def _names_build(name: str) -> bool:
    """Return whether a name is that of a build tool, or has a word such as `test`, as `run_tests.sh` does."""
    return name in _BUILD_TOOLS or not _BUILD_WORDS.isdisjoint(re.findall(r"[a-z]+", name))


def search_patterns(command: str) -> list[str]:
    """Return the patterns that a command looks for, also where `git`, `xargs` or a wrapper starts the search."""
    return [pattern for words in shell.simple_commands(command) for pattern in _patterns(words)]


def _patterns(words: list[str]) -> Iterator[str]:
    for at, word in enumerate(words):
        program = shell.program_name(word)
        if program in _SEARCHERS:
            yield from _pattern_arguments(words[at + 1 :])
            return
        if program in _SCRIPTED_SEARCHERS:
            yield from _PATTERN_IN_SCRIPT.findall(" ".join(_operands(words[at + 1 :])[:1]))
            return


def _pattern_arguments(arguments: list[str]) -> list[str]:
    """Return the values of grep's `-e` options or, if it has none, its first operand. One from a file is empty."""
    if "-f" in arguments or "--file" in arguments:
        return [""]
    named = [value for option, value in _with_previous(arguments) if option.lower() in _PATTERN_OPTIONS]
    return named or _operands(arguments)[:1]


def _operands(arguments: list[str]) -> list[str]:
    """Return the arguments that are neither options nor their values."""
    if "--" in arguments:
        end = arguments.index("--")
        return _operands(arguments[:end]) + arguments[end + 1 :]
    pairs = _with_previous(arguments)
    return [word for previous, word in pairs if not (word.startswith("-") or _OPTION_WITH_VALUE.fullmatch(previous))]


def _with_previous(words: list[str]) -> Iterator[tuple[str, str]]:
    return zip(["", *words], words, strict=False)


def recalled_ids(command: str) -> list[str]:
    """Return the ids that a command asks for with `echo pxcache recall ID`. A model may forget the `echo`."""
    if RECALL not in command:
        return []
    ids = []
    for words in shell.simple_commands(command):
        found = _RECALL.fullmatch(" ".join(words))
        if found and ">" not in words and ">>" not in words:
            ids += [word.lower() for word in found[1].split() if not shell.is_redirection(word)]
    return list(dict.fromkeys(ids))
