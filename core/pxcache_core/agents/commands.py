"""Tells from a shell command what the agent wants of it: a log, the matches of a search, or text that was hidden."""

import re
from collections.abc import Iterator

from pxcache_core.agents import shell

RECALL = "pxcache recall"

_BUILD_TOOLS = shell.word_set("""
    make gmake ninja cmake meson bazel msbuild xcodebuild mvn mvnw gradle gradlew sbt tsc webpack pytest unittest tox
    nox jest vitest mocha ava rspec phpunit ctest nextest gotestsum bats prove clippy
""")
_BUILD_WORDS = shell.word_set("test tests spec specs check lint verify ci build compile install setup")
_INSTALL_VERBS = shell.word_set("i add get sync update upgrade fetch pull download restore")
# Programs that take a subcommand, as in `npm test` and `apt-get install`.
_PACKAGE_TOOLS = re.compile(
    r"npm|pnpm|yarn|bun|deno|pip[\d.]*|pipx|uv|poetry|pipenv|hatch|pdm|conda|(?:micro)?mamba|pixi|cargo|go|dotnet|swift"
    r"|mix|zig|flutter|dart|composer|gem|bundle|cabal|stack|apt|apt-get|dnf|yum|apk|brew|docker|podman|compose"
)
# Words that only lead up to the script or the task that is run, as in `sh build.sh` and `timeout 60 npx jest`.
_LEADING = re.compile(
    r"npx|bunx|uvx|node|turbo|nx|python[\d.]*|py|manage\.py|php|ruby|rake|rails|mise|just|task|(?:ba|z)?sh|rtk"
    r"|sudo|env|timeout|nice|nohup|run|exec|\d+[smh]?"
)
# Programs that add nothing to a log that the agent could be waiting for.
_QUIET = shell.word_set("""
    cd pushd popd export unset set source . echo printf true sleep exit rm mkdir cp touch chmod tee head tail cat
""")
_SEARCHERS = re.compile(r"(?:[efzup]|ast-)?grep|rg|ag|ack|findstr|select-string|sls")
_SCRIPTED_SEARCHERS = frozenset({"sed", "awk", "perl"})
_PATTERN_IN_SCRIPT = re.compile(r"/((?:[^/\\]|\\.)+)/")
_PATTERN_OPTIONS = ("-e", "--regexp", "-pattern")
_OPTION_WITH_VALUE = re.compile(r"-[a-zA-Z]*[ABCmgtTdjM]|-(?:Literal)?Path|-Context")
_ID = re.compile(r"[0-9a-f]+\b")
_RECALL = re.compile(rf"(?:echo (?:-\w+ )?)?{RECALL} (.+)")


def makes_log(command: str) -> bool:
    """Return whether a command tests, builds or installs, and prints nothing else that the agent may have wanted."""
    commands = [words for words in shell.simple_commands(command) if shell.program_name(words[0]) not in _QUIET]
    return bool(commands) and all(map(_builds, commands)) and not search_patterns(command)


def _builds(words: list[str]) -> bool:
    """Return whether the program, its subcommand or its script tests, builds or installs. Later words do not count."""
    names = [shell.program_name(word) for word in words if not (word.startswith("-") or "=" in word)]
    if names[:1] == ["gh"]:
        return names[1:3] in (["run", "view"], ["run", "watch"])
    for previous, name in _with_previous(names):
        if not (_LEADING.fullmatch(name) or _PACKAGE_TOOLS.fullmatch(name)):
            installs = name in _INSTALL_VERBS and bool(_PACKAGE_TOOLS.fullmatch(previous))
            return installs or (" " not in name and _names_build(name))
    return names in (["yarn"], ["bundle"])  # alone, they install


def _names_build(name: str) -> bool:
    """Return whether a name is that of a build tool, or has a word such as `test`, as `run_tests.sh` does."""
    return name in _BUILD_TOOLS or not _BUILD_WORDS.isdisjoint(re.findall(r"[a-z]+", name))


def search_patterns(command: str) -> list[str]:
    """Return the patterns that a command looks for, also where `git`, `xargs` or a wrapper starts the search."""
    return [pattern for words in shell.simple_commands(command) for pattern in _patterns(words)]


def _patterns(words: list[str]) -> Iterator[str]:
    for at, word in enumerate(words):
        program = shell.program_name(word)
        if _SEARCHERS.fullmatch(program):
            yield from _pattern_arguments(words[at + 1 :])
            return
        if program in _SCRIPTED_SEARCHERS:
            yield from _PATTERN_IN_SCRIPT.findall(" ".join(_operands(words[at + 1 :])[:1]))
            return


def _pattern_arguments(arguments: list[str]) -> list[str]:
    """Return the values of grep's `-e` options or, if it has none, its first operand. One from a file is empty.

    The word after a long option may be its value or the pattern, so it is returned too.
    """
    if "-f" in arguments or "--file" in arguments:
        return [""]
    pairs = list(_with_previous(arguments))
    named = [value for option, value in pairs if option.lower() in _PATTERN_OPTIONS]
    named += [word.removeprefix("--regexp=") for word in arguments if word.startswith("--regexp=")]
    doubtful = {value for option, value in pairs if option.startswith("--") and option != "--" and "=" not in option}
    operands = _operands(arguments)
    sure = next((at for at, word in enumerate(operands) if word not in doubtful), len(operands))
    return named or operands[: sure + 1]


def _operands(arguments: list[str]) -> list[str]:
    """Return the arguments that are neither options nor their values."""
    if "--" in arguments:
        end = arguments.index("--")
        return _operands(arguments[:end]) + arguments[end + 1 :]
    pairs = _with_previous(arguments)
    return [word for previous, word in pairs if not (word.startswith("-") or _OPTION_WITH_VALUE.fullmatch(previous))]


def _with_previous(words: list[str]) -> Iterator[tuple[str, str]]:
    """Pair each word with the one before it, which comes first in the pair and is empty for the first word."""
    return zip(["", *words], words, strict=False)


def recalled_ids(command: str) -> list[str]:
    """Return the ids that a command asks for with `echo pxcache recall ID`. A model may forget the `echo`."""
    if RECALL not in command:
        return []
    ids = []
    for words in shell.simple_commands(command):
        found = _RECALL.fullmatch(" ".join(words))
        if found and ">" not in words and ">>" not in words:
            asked = [word.lower() for word in found[1].split() if not shell.is_redirection(word)]
            is_prose = len(asked) > 1 and not _ID.match(asked[0])
            if not (is_prose or "$" in found[1]):
                ids += asked
    return list(dict.fromkeys(ids))
