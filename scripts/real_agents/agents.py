"""How each agent is started, and how a model calls its tools."""

import json
import platform
import sqlite3
from abc import ABC, abstractmethod
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

Use = tuple[str, dict[str, Any] | str]  # a tool's name and its arguments

_CPU = "arm64" if platform.machine() == "aarch64" else "x64"


@dataclass(frozen=True)
class Client(ABC):
    """Says how a program is installed and started."""

    model: str
    settings: tuple[str, ...] = ()  # for pxcache
    jobs: int = 0  # further turns, each with a log of its own
    variables: tuple[tuple[str, str], ...] = ()  # for the program
    follows: str = ""  # the trial whose home folder this one starts with
    only_for_samples: bool = False

    package: ClassVar[str]
    release: ClassVar[str] = ""  # follows the package's name for npm, unless the newest will do
    program: ClassVar[str]  # under node_modules, or under its Python environment
    python: ClassVar[tuple[str, ...]] = ()  # for a package from PyPI, the interpreters that it runs on
    host: ClassVar[str]
    key_variable: ClassVar[str]
    resumes: ClassVar[bool] = True  # without a terminal
    files: ClassVar[dict[str, Any]] = {}  # JSON to put in its home folder
    logs_every_request: ClassVar[bool] = False  # also those outside the conversation, such as for a summary

    @property
    def uses_websocket(self) -> bool:
        return False

    @abstractmethod
    def arguments(self, prompt: str, *, resume: bool) -> list[str]: ...

    def typed(self, prompt: str) -> str:
        """Return the program's standard input."""
        return ""

    def exports(self, home: Path) -> list[list[str]]:
        """Return the arguments with which the program prints each of its conversations."""
        return []


class Agent(Client):
    """A client whose model calls tools."""

    @abstractmethod
    def is_sub_agent(self, headers: dict[str, str], body: dict[str, Any]) -> bool: ...

    @abstractmethod
    def read(self, path: Path) -> Use: ...

    @abstractmethod
    def edit(self, path: Path, old_line: str, new_line: str) -> Use: ...

    @abstractmethod
    def shell(self, command: str) -> Use: ...

    @abstractmethod
    def delegate(self, task: str) -> list[Use]:
        """One call a turn, until the sub-agent has answered. None for an agent that has no sub-agents."""

    def report_back(self, answer: str) -> Use | None:
        """The call with which a sub-agent ends, if plain words do not."""
        return None


class ClaudeCode(Agent):
    package = "@anthropic-ai/claude-code"
    program = f"{package}-linux-{_CPU}/claude"
    host = "api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        allowed = "Read,Edit,Agent,Bash(sh test.sh:*)"  # not `echo`: a recall must need no permission
        resuming = ["--continue"] * resume
        return [
            "--model",
            self.model,
            "--permission-mode",
            "default",
            "--allowedTools",
            allowed,
            *resuming,
            "-p",
            prompt,
        ]

    def is_sub_agent(self, headers: dict[str, str], body: dict[str, Any]) -> bool:
        return "x-claude-code-agent-id" in headers

    def read(self, path: Path) -> Use:
        return "Read", {"file_path": str(path)}

    def edit(self, path: Path, old_line: str, new_line: str) -> Use:
        return "Edit", {"file_path": str(path), "old_string": old_line, "new_string": new_line}

    def shell(self, command: str) -> Use:
        return "Bash", {"command": command}

    def delegate(self, task: str) -> list[Use]:
        call = {"description": "Review", "prompt": task, "subagent_type": "general-purpose", "run_in_background": False}
        return [("Agent", call)]


class ClaudeSession(ClaudeCode):
    """Claude Code in one process, which reads its prompts from standard input."""

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        streams = ["--input-format", "stream-json", "--output-format", "stream-json", "--verbose"]
        return [*streams, *super().arguments(prompt, resume=resume)[:-1]]


class Codex(Agent):
    package = "@openai/codex"
    program = f"{package}/bin/codex.js"
    host = "api.openai.com"
    key_variable = "CODEX_API_KEY"

    @property
    def uses_websocket(self) -> bool:
        return "pxcache_websocket=false" not in self.settings

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return ["exec", "--model", self.model, "--sandbox", "workspace-write", *["resume", "--last"] * resume, prompt]

    def is_sub_agent(self, headers: dict[str, str], body: dict[str, Any]) -> bool:
        return "x-openai-subagent" in headers

    def read(self, path: Path) -> Use:
        return self.shell(f"cat {path.parent.name}/{path.name}")

    def edit(self, path: Path, old_line: str, new_line: str) -> Use:
        patch = f"*** Begin Patch\n*** Update File: {path}\n@@\n-{old_line}\n+{new_line}\n*** End Patch"
        return "exec", f"text(await tools.apply_patch({json.dumps(patch)}));"

    def shell(self, command: str) -> Use:
        return "exec", f"text(await tools.exec_command({{cmd: {json.dumps(command)}}}));"

    def delegate(self, task: str) -> list[Use]:
        return [
            ("collaboration.spawn_agent", {"task_name": "review", "message": task}),
            ("collaboration.wait_agent", {"timeout_ms": 120_000}),
        ]


class GeminiCli(Agent):
    package = "@google/gemini-cli"
    program = f"{package}/bundle/gemini.js"
    host = "generativelanguage.googleapis.com"
    key_variable = "GEMINI_API_KEY"

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        resuming = ["--resume", "latest"] * resume
        return ["--skip-trust", "--approval-mode", "yolo", "--model", self.model, *resuming, "-p", prompt]

    def is_sub_agent(self, headers: dict[str, str], body: dict[str, Any]) -> bool:
        return '"name": "complete_task"' in json.dumps(body.get("tools"))

    def read(self, path: Path) -> Use:
        return "read_file", {"file_path": str(path)}

    def edit(self, path: Path, old_line: str, new_line: str) -> Use:
        return "replace", {"file_path": str(path), "old_string": old_line, "new_string": new_line, "instruction": "Fix"}

    def shell(self, command: str) -> Use:
        return "run_shell_command", {"command": command}

    def delegate(self, task: str) -> list[Use]:
        return [("invoke_agent", {"agent_name": "generalist", "prompt": task})]

    def report_back(self, answer: str) -> Use:
        return "complete_task", {"result": {"response": answer}}


class EarlyGeminiCli(GeminiCli):
    """A release that writes each chat as one JSON document."""

    package = "early-gemini-cli"
    release = "@npm:@google/gemini-cli@0.30.0"
    program = f"{package}/dist/index.js"

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return [word for word in super().arguments(prompt, resume=resume) if word != "--skip-trust"]

    def delegate(self, task: str) -> list[Use]:
        return []


class Opencode(Agent):
    package = "opencode-ai"
    program = f"opencode-linux-{_CPU}/bin/opencode"
    host = "api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return ["run", "--model", f"anthropic/{self.model}", *["--continue"] * resume, prompt]

    def is_sub_agent(self, headers: dict[str, str], body: dict[str, Any]) -> bool:
        return "x-parent-session-id" in headers

    def read(self, path: Path) -> Use:
        return "read", {"filePath": str(path)}

    def edit(self, path: Path, old_line: str, new_line: str) -> Use:
        return "edit", {"filePath": str(path), "oldString": old_line, "newString": new_line}

    def shell(self, command: str) -> Use:
        return "bash", {"command": command, "description": "Run the tests"}

    def delegate(self, task: str) -> list[Use]:
        return [("task", {"description": "Review", "prompt": task, "subagent_type": "general"})]

    def exports(self, home: Path) -> list[list[str]]:
        return [["export", session] for session in self._sessions(home, "session")]

    def _sessions(self, home: Path, table: str) -> list[str]:
        with closing(sqlite3.connect(home / ".local/share/opencode/opencode.db")) as database:
            return [session for (session,) in database.execute(f"SELECT id FROM {table}")]


class Opencode2(Opencode):
    package = "@opencode/cli"
    program = f"{package}-linux-{_CPU}/bin/opencode"

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return [*super().arguments(prompt, resume=resume), "--standalone", "--auto"]

    def read(self, path: Path) -> Use:
        return "read", {"path": str(path)}

    def edit(self, path: Path, old_line: str, new_line: str) -> Use:
        return "edit", {"path": str(path), "oldString": old_line, "newString": new_line}

    def shell(self, command: str) -> Use:
        return "shell", {"command": command}

    def delegate(self, task: str) -> list[Use]:
        return [("subagent", {"description": "Review", "prompt": task, "agent": "general"})]

    def exports(self, home: Path) -> list[list[str]]:
        return [["session", "export", "--standalone", session] for session in self._sessions(home, "session_v2")]


class Pi(Agent):
    package = "@earendil-works/pi-coding-agent"
    program = f"{package}/dist/cli.js"
    host = "api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return ["--offline", "--model", f"anthropic/{self.model}", *["--continue"] * resume, "-p", prompt]

    def is_sub_agent(self, headers: dict[str, str], body: dict[str, Any]) -> bool:
        return False

    def read(self, path: Path) -> Use:
        return "read", {"path": str(path)}

    def edit(self, path: Path, old_line: str, new_line: str) -> Use:
        return "edit", {"path": str(path), "edits": [{"oldText": old_line, "newText": new_line}]}

    def shell(self, command: str) -> Use:
        return "bash", {"command": command}

    def delegate(self, task: str) -> list[Use]:
        return []


class PiWithUpkeep(Pi):
    """pi with its logs in another folder, and with cache warming, a branch summary and a compaction."""

    logs_every_request = True
    files: ClassVar[dict[str, Any]] = {
        ".pi/agent/settings.json": {"sessionDir": "~/.pi/moved"},
        # pi warms an entry ten seconds before it believes that it ends.
        ".pi/agent/models.json": {
            "providers": {"anthropic": {"modelOverrides": {"claude-sonnet-4-6": {"promptCache": {"short": 14}}}}}
        },
    }

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        extension = ["--extension", str(Path(__file__).with_name("pi_upkeep.js"))]
        return [*extension, *super().arguments(prompt, resume=resume), *["/upkeep"] * (not resume)]


class Cline(Agent):
    package = "cline"
    program = f"{package}/bin/cline"
    host = "api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"
    resumes = False

    _REVIEWER = "You review one module, and change nothing."

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return ["--act", "--provider", "anthropic", "--model", self.model, prompt]

    def is_sub_agent(self, headers: dict[str, str], body: dict[str, Any]) -> bool:
        return self._REVIEWER in json.dumps(body.get("system"))

    def read(self, path: Path) -> Use:
        return "read_files", {"files": [{"path": str(path)}]}

    def edit(self, path: Path, old_line: str, new_line: str) -> Use:
        return "editor", {"path": str(path), "old_text": old_line, "new_text": new_line}

    def shell(self, command: str) -> Use:
        return "run_commands", {"commands": [command]}

    def delegate(self, task: str) -> list[Use]:
        return [("spawn_agent", {"systemPrompt": self._REVIEWER, "task": task})]


@dataclass(frozen=True)
class Aider(Client):
    flags: tuple[str, ...] = ()

    package = "aider-chat"
    program = "bin/aider"
    python = ("python3.12", "python3.11")
    host = "api.anthropic.com"
    key_variable = "ANTHROPIC_API_KEY"

    def arguments(self, prompt: str, *, resume: bool) -> list[str]:
        # When it streams, Aider can deadlock: it leaves a reply to the garbage collector, which needs httpcore's lock.
        unwanted = (
            "stream",
            "analytics",
            "check-update",
            "show-release-notes",
            "fancy-input",
            "auto-commits",
            "auto-lint",
        )
        return ["--model", self.model, "--yes-always", *(f"--no-{name}" for name in unwanted), *self.flags]

    def typed(self, prompt: str) -> str:
        return prompt


_THREADS = (("CLAUDE_CODE_TETHER_LIVE", "1"),)
_EARLY_EPOCHS = ("pxcache_epoch_min_tokens=25000", "pxcache_drop_thinking_min_tokens=0", "pxcache_expected_turns=60")

AGENTS: dict[str, Client] = {
    "aider": Aider("claude-sonnet-4-5"),  # sets no marker
    "aider-marking": Aider("claude-sonnet-4-5", flags=("--cache-prompts",)),
    "claude": ClaudeCode("claude-fable-5"),
    "claude-opus": ClaudeCode("claude-opus-5-6"),  # binds its thinking to all that precedes it
    "claude-sonnet": ClaudeCode("claude-sonnet-4-5"),  # the client puts a counter inside its results
    "claude-threads": ClaudeCode("claude-opus-5-6", variables=_THREADS),
    "claude-threads-long": ClaudeSession("claude-opus-5-6", _EARLY_EPOCHS, jobs=60, variables=_THREADS),
    "cline": Cline("claude-fable-5"),
    "codex": Codex("gpt-6.3-astra"),
    "codex-long": Codex("gpt-6.3-astra", jobs=50),
    "codex-long-no-resend": Codex("gpt-6.3-astra", ("pxcache_websocket_resend=false",), jobs=50),
    "codex-http": Codex("gpt-6.3-astra", ("pxcache_websocket=false",)),
    "gemini": GeminiCli("gemini-3.7-flash"),
    "gemini-auto": GeminiCli("auto"),  # asks a small model which one to use
    "gemini-early": EarlyGeminiCli("gemini-2.5-flash", only_for_samples=True),
    "opencode": Opencode("claude-fable-5"),
    "opencode2-upgraded": Opencode2("claude-fable-5", follows="opencode", only_for_samples=True),
    "pi": Pi("claude-sonnet-4-6"),
    "pi-upkeep": PiWithUpkeep("claude-sonnet-4-6", only_for_samples=True),  # needs pi 1, and so Node 22
}
