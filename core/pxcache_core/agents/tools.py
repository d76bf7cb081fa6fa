"""What a tool call does, from the table of known agents and, failing that, from its name and arguments."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from msgspec import Struct

from pxcache_core.agents import commands, shell
from pxcache_core.agents.content import is_only_notices, unwrap
from pxcache_core.agents.source_code import is_source
from pxcache_core.catalog import tables
from pxcache_core.prompt.blocks import Call
from pxcache_core.prompt.jsonio import Json, as_text, dumps, spelled, try_parse

_USUAL_TARGETS = ("file_path", "filePath", "path", "command", "cmd", "commands", "pattern", "query", "url")
_USUAL_PARTS = ("offset", "limit", "start_line", "end_line", "view_range", "range", "head", "tail")
_UNNAMED = frozenset({"description", "timeout", "security_risk", "task_progress"})  # vary without changing the call
_NAME_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SCRIPTED_COMMAND = re.compile(r"""\bcmd["']?\s{0,9}:\s{0,9}("(?:[^"\\]|\\.){0,4000}"|'[^']{0,4000}'|`[^`]{0,4000}`)""")
_RULE_FILE = re.compile(
    r"""(?:(?<![\w-])(?:AGENTS?|CLAUDE|GEMINI|QWEN|CRUSH|WARP|SKILL|CONVENTIONS)(?:\.local|\.override)?\.md
    | [.-]instructions\.md | \.mdc | \.(?:cursor|cline|windsurf|roo)rules | \.goosehints
    | (?<!\w)memory\b.{0,200}?(?:\.md|\.txt|/\*) | (?<!\w)(?:memories|memory[-_]bank)[/\\]\w*
    | (?<!\w)\.\w{1,20}[/\\]{1,2}(?:rules|skills|commands|agents|prompts|steering|microagents)[/\\][^\s"']{1,200}\.md
    )(?![\w-])""",
    re.IGNORECASE | re.VERBOSE,
)
_PATTERN_ARGUMENTS = ("pattern", "regex")
_PLACE_WORDS = frozenset({"path", "dir", "file", "glob", "include", "type", "mode", "url", "uri", "server"})
_FETCHING_WORDS = frozenset({"get", "fetch", "query", "lookup", "show", "describe"})
_SHELL_WORDS = frozenset({"shell", "bash", "terminal", "powershell", "command", "commands", "cmd"})
_RUNNING_WORDS = frozenset({"run", "exec", "execute", "in", "local", "tool", "stdout"})
# How clients say that a command goes on in the background.
_BACKGROUND_ID = re.compile(r"""(?:(?:session|cell) ID |background with ID: |"session_id": ?)(\w++)""")
_OPENING_CHARS = 500
_LABEL_CHARS = 70
_LABEL_ARGUMENTS = 3


class Action(StrEnum):
    READ = "read"
    SEARCH = "search"
    WRITE = "write"
    EDIT = "edit"
    SHELL = "shell"
    SCRIPT = "script"
    WORDS = "words"
    OTHER = "other"

    @property
    def is_open_ended(self) -> bool:
        """Whether a call of this kind may do and print anything."""
        return self in (Action.SHELL, Action.SCRIPT, Action.OTHER)


_NAME_HINTS = {
    Action.WORDS: {"skill", "ask", "instructions", "memory", "memories"},
    Action.EDIT: {"write", "edit", "replace", "patch", "create", "insert", "update", "delete"},
    Action.READ: {"read", "view", "cat", "open", "contents", "file"},
    Action.SEARCH: {"search", "grep", "glob", "find", "list"},
}


class _Tool(Struct, frozen=True, forbid_unknown_fields=True):
    does: Action
    target: str = ""
    part: tuple[str, ...] = _USUAL_PARTS
    modes: dict[str, dict[str, Action]] = {}  # argument -> its value -> what the tool then does
    output_if: str = ""  # text near the start of a result that makes it ordinary output
    numbers_lines: bool = False
    polls: str = ""
    runs_shell: bool = False


@dataclass(frozen=True)
class Use:
    """One call, understood."""

    name: str
    action: Action
    target: str  # its command, path or query
    label: str  # how a note in the prompt names it
    identity: int  # equal for calls that ask for the same thing
    paths: tuple[str, ...] = ()
    prints_files: bool = False
    whole_file: bool = False  # reads or writes all of its one file
    harmless: bool = False  # may be made again
    output_if: str = ""  # as in the table
    is_listed: bool = False  # in the table
    numbers_lines: bool = False  # puts a number before each line of a file that it shows
    command: str = ""  # all that it runs in a shell
    started: str = ""  # the id of that command, if it goes on in the background
    polled: str = ""  # the id of the background command whose output it returns
    sought: tuple[str, ...] = ()  # the patterns or words that a search tool is given

    @property
    def only_fetches(self) -> bool:
        """Whether the call is known to change nothing, or its tool's name suggests so."""
        has_fetching_name = self.action is Action.OTHER and not _FETCHING_WORDS.isdisjoint(_name_words(self.name))
        return self.harmless or has_fetching_name or self.action in (Action.READ, Action.SEARCH)

    @property
    def search_patterns(self) -> list[str]:
        """What the call looks for, with a search tool or with a command."""
        return [*self.sought, *commands.search_patterns(self.command)]

    @property
    def changes_files(self) -> bool:
        return self.action in (Action.WRITE, Action.EDIT)

    def given(self, result: str) -> "Use":
        """Return this use as the text of its result shows it to be, where the call alone does not tell.

        No table can list every tool and wrapper that prints a file, and one tool may return a report or a log.
        """
        use = self
        if self.output_if and self.output_if in result[:_OPENING_CHARS]:
            use = replace(self, action=Action.OTHER)
        if self.command and (background := _BACKGROUND_ID.search(result, 0, _OPENING_CHARS)):
            use = replace(use, started=background[1])
        if is_only_notices(result):
            return replace(use, action=Action.WORDS)
        is_open = use.action.is_open_ended or not use.is_listed
        if is_open and not use.prints_files and any(map(is_source, _texts(unwrap(result)[0]))):
            return replace(use, prints_files=True)
        return use


class ToolCatalog:
    def __init__(self, overrides: str = "") -> None:
        agents = tables.typed_entries(tables.load("tools.toml", overrides)["agents"], Json, "agents")
        shipped = tables.load("tools.toml")["agents"]
        self._tools: defaultdict[str, list[_Tool]] = defaultdict(list)
        for agent, tools in agents.items():
            for name, tool in tables.typed_entries(tools, _Tool, f"agents.{agent}").items():
                is_users = tools[name] != shipped.get(agent, {}).get(name)
                self._tools[name].insert(0 if is_users else len(self._tools[name]), tool)

    def use(self, call: Call) -> Use:
        """Return what `call` does. Showing an agent's rule file or memory counts as receiving instructions."""
        tool = self._find(call.name, call.arguments)
        use, is_listed = self._use(call, tool), call.name in self._tools
        use = replace(
            use,
            output_if=tool.output_if,
            is_listed=is_listed,
            numbers_lines=tool.numbers_lines,
            polled=_polled(tool, call.arguments),
        )
        may_show_file = use.prints_files or use.action.is_open_ended
        if may_show_file and _RULE_FILE.search(use.target or as_text(call.arguments)):
            return replace(use, action=Action.WORDS)
        return use

    def is_shell(self, name: str) -> bool:
        """Return whether the tool with this name runs shell commands.

        The name of an unlisted one must say that and nothing else, unlike `execute_sql_command`. An argument called
        `command` proves nothing, since a database's or an editor's tool may have one too.
        """
        if name in self._tools:
            return any(tool.does is Action.SHELL or tool.runs_shell for tool in self._tools[name])
        words = _name_words(name.rpartition("__")[2]) - _RUNNING_WORDS  # without an MCP server's name
        return bool(words) and words <= _SHELL_WORDS

    def _use(self, call: Call, tool: _Tool) -> Use:
        given = call.arguments
        arguments = {name: value for name, value in given.items() if name not in _UNNAMED or name == tool.target}
        key = tool.target if tool.target in arguments else next((k for k in _USUAL_TARGETS if k in arguments), "")
        target = _plain(arguments[key]) if key else ""
        action = next((m[v] for k, m in tool.modes.items() if (v := str(arguments.get(k))) in m), tool.does)
        identity = hash((call.name, dumps(arguments, sort_keys=True)))
        if action in (Action.SHELL, Action.SCRIPT):
            lines = _commands(key, arguments) if action is Action.SHELL else _scripted_commands(target)
            command = "\n".join(lines)
            does = shell.effects(command)
            # A script that cannot be read may print a file, and is protected as if it did.
            unread = action is Action.SCRIPT and len(lines) < max(target.count("exec_command("), 1)
            prints, harmless = does.prints_files or unread, does.harmless and action is Action.SHELL
            if action is Action.SCRIPT or key == "commands":
                target = "; ".join(lines) or target
            label = _label(call.name, {key: target})
            return Use(
                call.name, action, target, label, identity, does.paths, prints, harmless=harmless, command=command
            )
        on_file = action in (Action.READ, Action.WRITE, Action.EDIT) and bool(target)
        several = _paths(arguments[key]) if on_file and isinstance(arguments[key], list) else ()
        part = {name: arguments[name] for name in tool.part if arguments.get(name) is not None}
        return Use(
            call.name,
            action,
            target,
            _label(call.name, {key: arguments[key]} | part if key else arguments),
            identity,
            paths=several or ((target,) if on_file else ()),
            prints_files=action is Action.READ,
            whole_file=on_file and action is not Action.EDIT and not part and not several,
            harmless=action in (Action.READ, Action.SEARCH) and call.name in self._tools,
            sought=_sought(call.name, arguments),
        )

    def _find(self, name: str, arguments: Json) -> _Tool:
        if known := self._tools.get(name):
            return next((tool for tool in known if not tool.target or tool.target in arguments), known[0])
        if action := _hinted_action(name):
            # Any further argument of an unknown reader may pick a part of the file.
            others = tuple(key for key in arguments if key not in _USUAL_TARGETS and key not in _UNNAMED)
            return _Tool(action, part=others) if action is Action.READ else _Tool(action)
        return _Tool(Action.OTHER if arguments.keys().isdisjoint(("command", "cmd", "commands")) else Action.SHELL)


def _name_words(name: str) -> set[str]:
    return {word.lower() for word in _NAME_WORD.findall(name)}


def _hinted_action(name: str) -> Action | None:
    words = _name_words(name)
    return next((action for action, hints in _NAME_HINTS.items() if words & hints), None)


def _sought(tool: str, arguments: Json) -> tuple[str, ...]:
    """Return the patterns among a search tool's arguments or, if it has none, each word of its query."""
    if _name_words(tool).isdisjoint({"search", "grep", "find"}):
        return ()
    patterns = [_plain(arguments[name]) for name in _PATTERN_ARGUMENTS if name in arguments]
    if patterns:
        return tuple(patterns)
    others = (value for name, value in arguments.items() if _PLACE_WORDS.isdisjoint(_name_words(name)))
    queries = [_plain(value) for value in others if isinstance(value, str | list)]
    return tuple(word for query in queries for word in query.split() if len(word) > 2)


def _polled(tool: _Tool, arguments: Json) -> str:
    """Return the id of the background command that a call only waits for. One that types into it does more."""
    types = tool.target != tool.polls and arguments.get(tool.target)
    return spelled(arguments[tool.polls]) if tool.polls in arguments and not types else ""


def _commands(key: str, arguments: Json) -> list[str]:
    """Return the commands in an argument. A list is the words of one command, unless it is called `commands`."""
    value = arguments.get(key, "")
    if key == "commands" and isinstance(value, list):
        return [_command(entry) for entry in value]
    return [_command(arguments if key == "command" else value)]


def _command(entry: Any) -> str:
    """Return a command that is given as text, as a list of words, or as a record of a program and its `args`."""
    if isinstance(entry, dict):
        words = entry.get("args")
        entry = [entry.get("command", ""), *words] if isinstance(words, list) else entry.get("command", "")
    return shell.command_line(list(map(spelled, entry))) if isinstance(entry, list) else spelled(entry)


def _paths(entries: list[Any]) -> tuple[str, ...]:
    return tuple(spelled(entry.get("path", "") if isinstance(entry, dict) else entry) for entry in entries)


def _texts(output: str) -> list[str]:
    """Return `output`, or if it is JSON the strings that each make up a large part of it, such as a file's content."""
    value = try_parse(output) if output.lstrip().startswith(("{", "[")) else None
    pending, texts = [output if value is None else value], []
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and 4 * len(value) >= len(output):
            texts.append(value)
    return texts


def _scripted_commands(source: str) -> list[str]:
    return [try_parse(literal) or literal[1:-1] for literal in _SCRIPTED_COMMAND.findall(source)]


def _plain(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(spelled, value))
    return spelled(value)


def _label(name: str, arguments: Json) -> str:
    shown = list(arguments.items())[:_LABEL_ARGUMENTS]
    return f"{name}({', '.join(f'{shorten(key)}={shorten(as_text(value))}' for key, value in shown)})"


def shorten(text: str) -> str:
    """One short line that keeps both ends: a path's end and a command's start say the most."""
    half = _LABEL_CHARS // 2
    return (text if len(text) <= _LABEL_CHARS else f"{text[:half]}…{text[-half:]}").replace("\n", " ")
