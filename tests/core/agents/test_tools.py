import json

import pytest

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog import tables
from pxcache_core.catalog.tables import TableError
from pxcache_core.prompt.blocks import Call

BOOK = ToolCatalog()


def use(name, arguments, book=BOOK):
    return book.use(Call(name, arguments if isinstance(arguments, str) else json.dumps(arguments)))


# The tool, its arguments, what it does to which target, and the traits that hold.
AGENTS = {
    "claude-code": [
        ("Read", {"file_path": "a.py"}, "read a.py", "prints_files whole_file harmless"),
        ("Read", {"file_path": "a.py", "offset": 0}, "read a.py", "prints_files harmless"),
        ("Write", {"file_path": "a.py", "content": ""}, "write a.py", "whole_file changes_files"),
        ("Grep", {"path": "src", "pattern": "x"}, "search x", "harmless"),
        ("Bash", {"command": "make"}, "shell make", ""),
        ("TaskOutput", {"task_id": "a1"}, "words a1", ""),
        ("Agent", {"prompt": "Long", "description": "Look"}, "words Look", ""),
    ],
    "codex": [
        ("exec", 'text(await tools.exec_command({cmd: "cat \\"a.py\\""}))', 'script cat "a.py"', "prints_files"),
        ("exec", "tools.exec_command({'cmd': 'make'})", "script make", ""),
        ("exec", "tools.exec_command({cmd: `ls`}); tools.exec_command(next)", "script ls", "prints_files"),
        ("shell", {"command": ["bash", "-lc", "nl a.py"]}, "shell bash -lc nl a.py", "prints_files harmless"),
        ("update_plan", {"plan": []}, "edit ", "changes_files"),
        ("exec_command", {"cmd": "ls"}, "shell ls", "harmless"),
        ("apply_patch", "*** Begin Patch", "edit ", "changes_files"),
    ],
    "gemini-cli": [
        ("read_file", {"file_path": "a.py", "start_line": 3}, "read a.py", "prints_files harmless"),
        ("replace", {"file_path": "a.py"}, "edit a.py", "changes_files"),
        ("activate_skill", {"name": "pdf"}, "words pdf", ""),
    ],
    "opencode": [
        ("read", {"filePath": "a.py"}, "read a.py", "prints_files whole_file harmless"),
        ("edit", {"filePath": "a.py"}, "edit a.py", "changes_files"),
    ],
    "cline": [
        ("read_file", {"path": "a.py"}, "read a.py", "prints_files whole_file harmless"),
        ("read_files", {"files": [{"path": "a.py"}]}, 'read {"path":"a.py"}', "prints_files harmless"),
        ("run_commands", {"commands": ["ls", "cat a.py"]}, "shell ls; cat a.py", "prints_files harmless"),
        ("run_commands", {"commands": [{"command": "rm", "args": ["a"]}, "ls"]}, "shell rm a; ls", ""),
        ("skills", {"skill": "pdf"}, "words pdf", ""),
        ("search_files", {"path": ".", "regex": "x"}, "search x", "harmless"),
        ("ask_followup_question", {"question": "Which?"}, "words ", ""),
    ],
    "aider": [("write_file", {"path": "a.py"}, "write a.py", "whole_file changes_files")],
    "openhands": [
        ("str_replace_editor", {"command": "view", "path": "a.py"}, "read a.py", "prints_files whole_file harmless"),
        ("file_editor", {"command": "create", "path": "a.py"}, "write a.py", "whole_file changes_files"),
        ("str_replace_editor", {"command": "insert", "path": "a.py"}, "edit a.py", "changes_files"),
    ],
    "swe-agent": [
        ("open", {"path": "a.py"}, "read a.py", "prints_files harmless"),
        ("search_dir", {"search_term": "x"}, "search x", "harmless"),
    ],
}
UNKNOWN = [
    ("view", {"path": "a.py"}, "read a.py", "prints_files whole_file"),
    ("mcp__fs__readLines", {"path": "a.py", "from": 3}, "read a.py", "prints_files"),
    ("READ_FILE", {"path": "a.py"}, "read a.py", "prints_files whole_file"),
    ("delete_file", {"path": "a.py"}, "edit a.py", "changes_files"),
    ("load_skill", {}, "words ", ""),
    ("run", {"command": "cat a.py"}, "shell cat a.py", "prints_files harmless"),
    ("book_flight", {"to": "Oslo"}, "other ", ""),
]


@pytest.mark.parametrize(("name", "arguments", "does", "traits"), [c for cs in [*AGENTS.values(), UNKNOWN] for c in cs])
def test_what_a_call_does(name, arguments, does, traits):
    found = use(name, arguments)
    held = [trait for trait in ("prints_files", "whole_file", "harmless", "changes_files") if getattr(found, trait)]
    assert (f"{found.action} {found.target}", " ".join(held)) == (does, traits)


def test_every_shipped_agent_has_cases():
    assert tables.load("tools.toml")["agents"].keys() == AGENTS.keys()


def test_a_label_is_one_short_line_with_the_part_asked_for():
    assert use("Read", {"limit": 5, "file_path": "a.py"}).label == 'Read(file_path="a.py", limit=5)'
    assert use("Bash", {"command": "a\n" + "x" * 999 + "z"}).label == f'Bash(command="a\\n{"x" * 31}…{"x" * 33}z")'


def test_a_repeated_call_is_known_whatever_its_description_or_key_order():
    first = use("Bash", {"command": "ls", "cwd": "a", "description": "List"}).identity
    assert first == use("Bash", {"cwd": "a", "command": "ls", "description": "Again"}).identity
    assert first != use("Bash", {"command": "ls", "cwd": "b"}).identity


@pytest.mark.parametrize("agent", ["mine", "claude-code", "opencode", "swe-agent"])
def test_a_users_entry_wins_under_any_agent(agent):
    book = ToolCatalog(f'agents.{agent}.bash = {{ does = "words" }}')
    assert use("bash", {"command": "ls"}, book).action == "words"


@pytest.mark.parametrize(
    ("toml", "message"),
    [
        ('agents.a.t = { does = "dance" }', r"agents\.a\.t: Invalid enum value 'dance'"),
        ("agents.a = 1", r"agents\.a: "),
    ],
)
def test_a_bad_entry_is_named(toml, message):
    with pytest.raises(TableError, match=message):
        ToolCatalog(toml)


@pytest.mark.parametrize(
    "words",
    [
        ["powershell.exe", "-Command", "Get-Content -Raw a.py"],
        [r"C:\Program Files\PowerShell\7\pwsh.exe", "-NoLogo", "-Command", "Get-Content 'a.py'"],
        ["bash", "-l", "-c", "echo 'it; is' && cat a.py"],
        ["cat a.py"],
    ],
)
def test_a_read_in_a_list_of_words_is_a_read(words):
    found = use("shell", {"command": words})
    assert (found.prints_files, found.harmless, found.paths) == (True, True, ("a.py",))


@pytest.mark.parametrize(
    ("name", "arguments", "is_words"),
    [
        ("Read", {"file_path": "/a/pkg/AGENTS.md"}, True),
        ("read_file", {"file_path": r"C:\a\GEMINI.md"}, True),
        ("read_files", {"files": [{"path": "a.py"}, {"path": ".clinerules/style.md"}]}, True),
        ("mcp__fs__read_multiple_files", {"paths": ["CLAUDE.local.md"]}, True),
        ("Read", {"file_path": ".claude/rules/tests.md"}, True),
        ("Bash", {"command": "cat ~/.codex/skills/pdf/SKILL.md"}, True),
        ("exec", 'tools.exec_command({cmd: "sed -n 1,200p .github/copilot-instructions.md"})', True),
        ("Bash", {"command": "rtk AGENTS.md"}, True),  # any command that names one may print it
        ("Bash", {"command": "wc -l README.md"}, False),
        ("Write", {"file_path": "AGENTS.md"}, False),
        ("Read", {"file_path": "docs/user-agents.md"}, False),
        ("Read", {"file_path": "README.md"}, False),
    ],
)
def test_reading_a_rule_file_is_receiving_instructions(name, arguments, is_words):
    assert (use(name, arguments).action == "words") is is_words


CODE = "def total(cart):\n    n = len(cart)\n    return n\n" * 9
LOG = "10:00:01 INFO started\n" * 30


@pytest.mark.parametrize(
    ("name", "arguments", "result", "action", "prints_files"),
    [
        ("TaskOutput", {}, f"<task_type>local_agent</task_type>\n{LOG}", "words", False),
        ("TaskOutput", {}, "A report with no header.", "words", False),
        ("TaskOutput", {}, f"<task_type>local_bash</task_type>\n{LOG}", "other", False),
        ("Bash", {"command": "./show a"}, CODE, "shell", True),
        ("Bash", {"command": "./show a"}, LOG, "shell", False),
        ("Bash", {"command": "cat a.log"}, LOG, "shell", True),
        ("fetch_blob", {}, json.dumps({"sha": "1", "content": CODE}), "other", True),
        ("find_symbol", {}, CODE, "search", True),
        ("Grep", {"pattern": "x"}, CODE, "search", False),
        ("Bash", {"command": "true"}, "<system-reminder>\nAsk first.\n</system-reminder>", "words", False),
    ],
)
def test_a_result_shows_what_its_call_could_not(name, arguments, result, action, prints_files):
    found = use(name, arguments).given(result)
    assert (found.action, found.prints_files) == (action, prints_files)
