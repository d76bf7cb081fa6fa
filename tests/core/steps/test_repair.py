import pytest

from pxcache_core.steps.move_environment import without_environment
from pxcache_core.steps.repair import drift, note_on, same_tools, unannounced

LABEL = "[pxcache: not from the user. These session details have changed; their current values are:]"
A, B = '{"name":"a","input_schema":{"x":1,"required":["p","q"]}}', '{"name":"b"}'


def system(time="09:00", branch="main", files=("a.py", "b.py"), mode="Edit freely."):
    status = "".join(f"modified: {name}\n" for name in files)
    return ["You are an agent.", f"Time: {time}\n{mode}\n<env>\nBranch: {branch}\n{status}</env>\nBe brief."]


def environment(prompt):
    return prompt[1].split("\n")[2:-1]


@pytest.mark.parametrize(
    ("now", "same"),
    [
        ([B, A], True),
        ([B, '{"input_schema":{"required":["p","q"],"x":1},"name":"a"}'], True),
        ([A.replace('"p","q"', '"q","p"'), B], False),
        ([A.replace("1", "2"), B], False),
        ([A], False),
        ([A, A], False),
    ],
)
def test_tools_are_the_same_if_only_their_order_or_key_order_changed(now, same):
    assert same_tools([A, B], now) is same


@pytest.mark.parametrize(
    ("now", "lines"),
    [
        (system("09:01"), ["Time: 09:01"]),
        (system("09:01", "fix"), ["Time: 09:01", "Branch: fix"]),
        # One line of a list would not say which entry it replaces.
        (system(files=["a.py", "c.py"]), environment(system(files=["a.py", "c.py"]))),
        (system(files=[]), environment(system(files=[]))),
    ],
)
def test_the_note_gives_what_changed_under_a_label(now, lines):
    assert note_on(unannounced(system(), {}, drift(system(), now))).split("\n") == [LABEL, *lines]


def test_each_change_is_told_once_even_a_change_back():
    told, notes = {}, []
    for branch in ("main", "fix", "fix", "main", "main"):
        current = drift(system(), system(branch=branch))
        notes.append(note_on(unannounced(system(), told, current)).removeprefix(f"{LABEL}\n"))
        told = current
    assert notes == ["", "Branch: fix", "", "Branch: main", ""]


@pytest.mark.parametrize(
    "now",
    [
        system("09:01", mode="Plan only."),
        system("09:01", mode="Edit freely.\nPlan mode is on."),
        system("09:01 and hurry"),
        [*system(), "Plan mode is on."],
        ["\n".join(system())],
        system()[::-1],
    ],
)
def test_any_other_change_is_an_instruction(now):
    assert drift(system(), now) is None


def test_the_environment_block_can_be_moved_out():
    texts, note = without_environment(system())
    assert texts[1] == "Time: 09:00\nEdit freely.\n[pxcache: given after the user's message]\nBe brief."
    assert note.split("\n")[1:] == environment(system())
    assert without_environment(["No block."]) == (("No block.",), "")


HEADING = "# Environment\nYou have been invoked in the following environment: \n - Platform: linux\n"
GIT = "gitStatus: a snapshot\nCurrent branch: main\n\nStatus:\n"


@pytest.mark.parametrize(
    ("text", "one", "other"),
    [
        ("Current time: {}", "2026-12-25T09:59:00Z", "2027-01-01T10:00:00.123+01:00"),
        ("Be brief. The current date and time is {}.", "Friday, May 1st, 2026 at 9:05 AM EDT", "1 Jan 2027 10:00 EST"),
        ("- **Current time (UTC):** {}", "09:00", "09:01"),
        ("Today's date is {} (in the user's locale).", "Monday 15 September, 2025", "Tuesday 16 September, 2025"),
        ("Today's date is {}.", "2026-12-25", "2026-12-26"),
        ("Session id: {}", "a4", "b7"),
        ("<total_tokens>{} tokens left</total_tokens>", "900", "850"),
        ("<env>\n  Working directory: /a\n  Today's date: {}\n</env>", "Thu Dec 24 2026", "Fri Dec 25 2026"),
        ("<env>\n1. Platform: linux\n2. Date: {}\n</env>", "12/24/2026", "12/25/2026"),
        ("<env>\nIs directory a git repo: {}\nNever push.\n</env>", "no", "yes"),
        ("<environment_context>\n  <cwd>{}</cwd>\n</environment_context>", "/a", "/b c"),
        ("<environment_context><current_date>{}</current_date></environment_context>", "2026-12-25", "2026-12-26"),
        ("<environment_details>\n# Current Time\n{}\n</environment_details>", "1/2/2026, 9:00:01 AM", "9:05"),
        (HEADING + " - Primary working directory: {}", "/a", r"C:\My Files\b"),
        (HEADING + " - OS Version: {}", "Darwin 25.6.0", "Darwin 25.7.0"),
        (HEADING + " - Additional working directories:\n  - /a{}", "", "\n  - /b"),
        (HEADING + " - You are powered by the model named {0}. The exact model ID is m-{0}.", "4.5", "5"),
        (GIT + "{}\n\nRecent commits:\n1a2b3c4 Fix it", "(clean)", " M a.py\n?? b.py"),
    ],
)
def test_clocks_counters_and_environment_data_are_drift(text, one, other):
    assert drift(["Hi.", f"Rule.\n{text.format(one)}"], ["Hi.", f"Rule.\n{text.format(other)}"]) == {
        "1:1": text.format(other)
    }


@pytest.mark.parametrize(
    ("text", "one", "other"),
    [
        ("Safe to delete: vol-{}\nKeep at all costs: vol-{}", "0a1b2c3d4e|09f8e7d6c5", "09f8e7d6c5|0a1b2c3d4e"),
        ("Delete all backups older than {}.", "2026-01-01", "2026-12-01"),
        ("Deadline: {}", "17:00", "09:00"),
        ("Stop if the current time is {}.", "17:00", "09:00"),
        ("Deploy commit {} only.", "1a2b3c4", "9f8e7d6"),
        ("Refund customer_id: {}", "17", "18"),
        ("Today is 2026-01-01. Freeze starts {}.", "2026-02-01", "2026-01-01"),
        ("Keep:\nDate: {}\nDelete:\nDate: {}", "2026-01-01|2026-02-02", "2026-02-02|2026-01-01"),
        (HEADING + "{}", "Be brief.", " - Never push to main.\nBe brief."),
        (HEADING + " - {}: ask first", "Deletes", "Pushes"),
        (HEADING + " - Never touch:\n  - /a{}", "", "\n  - /b"),
        (HEADING + " - Shell: {}", "bash", "never use one"),
        ("<env>\nWorking directory: /a{}\n</env>", "", ". Never leave it"),
        ("<env>\nSafe to delete: vol-{}\n</env>", "0a1b2c3d4e", "09f8e7d6c5"),
        ("<env>\nPlatform: linux\n{}</env>", "Never push.\n", ""),
        ("<environment_context>\n<sandbox_mode>{}</sandbox_mode>\n</environment_context>", "write", "read-only"),
        ("gitStatus: a snapshot{}\nStatus:", "", ". Commit nothing."),
        ("gitStatus: a snapshot\nCurrent branch: main{}", "", ", which you must not push"),
    ],
)
def test_a_rule_is_never_drift_even_if_only_its_date_or_id_changes(text, one, other):
    assert drift([text.format(*one.split("|"))], [text.format(*other.split("|"))]) is None


def test_a_rule_in_the_environment_block_is_not_moved_out_with_it():
    [text], _ = without_environment([f"{HEADING} - Never push."])
    assert text == "[pxcache: given after the user's message]\n - Never push."


def test_a_place_that_an_old_ledger_repaired_stays_repaired():
    first, now = ["Rules.\nBuild of 2026-01-01."], ["Rules.\nBuild of 2026-01-02."]
    assert drift(first, now) is None
    assert drift(first, now, loose_places=["0:1"]) == {"0:1": "Build of 2026-01-02."}
    assert drift(first, ["Rules.\nDelete it all."], loose_places=["0:1"]) is None
