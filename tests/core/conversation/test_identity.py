"""What a request inherits identifies nobody, although its parent may be another user's."""

from dataclasses import replace

import pytest

from tests.fakes.conversation import ALL_FORMATS
from tests.fakes.driver import Driver, reply_to
from tests.fakes.script import Reply
from tests.fakes.work import WORDY, busy, prose

HEADING = "# Environment\nYou have been invoked in the following environment: \n"
GIT = "gitStatus: a snapshot\nCurrent branch: {branch}\nGit user: {user}\n\nStatus:\n M {branch}.py"
OPEN_TABS = "<environment_details>\n# VSCode Open Tabs\n{}/a.py\n</environment_details>"
NO_DIRECTORIES = [
    "Never write outside the cwd or /tmp.",
    "The working directory is /tmp unless the user names another.",
    "To run it elsewhere, pass <cwd>/srv</cwd>",
    "If it fails, try with working directory: /tmp",
    "Working directory: ~/app",
    "<env>\nWorking directory: ./app\n</env>",
    "<environment_context>\n<cwd>.</cwd>\n</environment_context>",
]
DIRECTORIES = [
    HEADING + " - Primary working directory: /My Files/app",
    "Current Working Directory: c:/app\r",
    "Your working directory is /app.",
    "**Working directory:** C:\\app",
    "<environment_context><cwd>/app</cwd></environment_context>",
]
PERSONAL = [
    "Session ID: {}",
    "Current time: 10:00 | **Conversation id**: `{}`",
    "Request id: {}",
    "trace_id={}",
    "The time is 10:00. Nonce is {}",
    "<env>\nSession ID: {}\n</env>",
    "<env>\nWorking directory: /app\nBranch: main | Session ID: {}\n</env>",
    "<env>\nWorking directory: /home/{}\n</env>",
    "<env>\nWorking directory: /app\nHome directory: /home/{}\n</env>",
    "<env>\nWorking directory: /app\nHostname: {}\n</env>",
    "<env>\nWorking directory: /app\nTime zone: {}\n</env>",
    "<env>\nWorking directory: /app\nHere is useful information about {}:\n</env>",
    "<env>\r\nWorking directory: C:\\Users\\{}\r\n</env>",
    "<env>\nBranch: {}\n</env>",
    "<environment_context><cwd>/{}</cwd></environment_context>",
    OPEN_TABS,
    HEADING + " - Primary working directory: /{}",
    HEADING + " - Primary working directory: /app\n - Additional working directories:\n  - /{}",
    "Working directory: /app\n" + GIT.format(branch="main", user="{}"),
    "Working directory: /{0}\n" + GIT.format(branch="{0}", user="dev"),
    GIT.format(branch="{0}", user="dev"),
    *(f"{no_directory}\n{GIT.format(branch='{0}', user='dev')}" for no_directory in NO_DIRECTORIES),
    "Paths are relative to the working directory, e.g. src/a.py\n" + OPEN_TABS,
    "<environment_details>\n# Current Time\n1/2/2026, 10:00:00 AM (Europe/{}, UTC+1:00)\n</environment_details>",
    HEADING + " - You are powered by the model ft-gpt-{}",
    HEADING + " - You are powered by the model named Opus. The exact model ID is arn:aws:bedrock:us-east-1:{}:x/y",
]
IMPERSONAL = [
    *(f"{directory}\n{GIT.format(branch='fix{0}', user='dev')}" for directory in DIRECTORIES),
    "Working directory: /app\n" + OPEN_TABS,
    "<environment_details>\n# Current Time\n1/2/2026, 9:00:0{} AM (Europe/Oslo, UTC+1:00)\n</environment_details>",
    "Current time: 10:0{}",
    "Session ID: a1\nTurn: {}",
    "Session ID: a1. Current time: 10:0{}",
    "<env>\nWorking directory: /app\nSession ID: a1\nToday's date: 2026-01-0{}\n</env>",
    "<environment_context><current_date>2026-01-0{}</current_date></environment_context>",
    "<environment_details>\n# Current Time\n1/2/2026, 9:00:0{} AM\n</environment_details>",
    "<env>\nWorking directory: /app\nBranch: fix{}\n</env>",
    "Working directory: /app\n" + GIT.format(branch="fix{0}", user="dev") + "\n\nRecent commits:\n1a2b3c{0} Fix id {0}",
    HEADING + " - You are powered by the model named {0}. The exact model ID is m-{0}.",
]


def under(details, talk):
    return replace(talk, system=f"{WORDY.system}\n{details}")


def ask(driver, details, turns):
    talk = busy(WORDY, turns, 2)
    return driver.send(under(details, talk), reply_to(talk, busy(talk, 1, 2)))


@pytest.mark.parametrize("details", PERSONAL)
@pytest.mark.parametrize("case", ["a shared transcript", "a cached reply"])
def test_a_second_user_gets_their_own_system_prompt(details, case):
    driver = Driver(markers=True)
    talk = busy(WORDY, 1) if case == "a shared transcript" else WORDY.assistant(prose(1, 9)).user("Go on.")
    driver.send(under(details.format("alice1"), WORDY), reply_to(WORDY, talk))
    own = under(details.format("bob2"), talk)
    sent = driver.send(own)
    assert own.system in sent.text
    assert "alice" not in sent.text


@pytest.mark.parametrize("details", IMPERSONAL)
def test_what_identifies_nobody_is_still_repaired(details):
    driver = Driver()
    sent = [ask(driver, details.format(turn + 1), turn) for turn in range(3)]
    assert sent[2].extends(sent[1])
    assert sent[1].extends(sent[0])


@pytest.mark.parametrize("wire_format", ALL_FORMATS)
@pytest.mark.parametrize("options", [{}, {"move_environment": True}, {"profile": "max"}], ids=str)
@pytest.mark.parametrize("rule", ["", "Plan only."])
def test_the_first_users_notes_and_pack_stay_theirs(wire_format, options, rule):
    def of(user, turn, rule=""):
        return f"{rule}\n<env>\nWorking directory: /{user}\nBranch: {user}-{turn}\n</env>"

    driver = Driver(wire_format, context_pack=lambda: "Files of alice", **options)
    alice = [ask(driver, of("alice", turn), turn) for turn in range(3)]
    assert "alice-1" in alice[-1].text
    bob = []
    for turn in (3, 4, 5):
        bob.append(ask(driver, of("bob", turn, rule), turn))
        assert b"alice" not in bob[-1].seen.raw
        if turn == 4:
            driver.restart()
    assert bob[-1].extends(bob[0])
    assert ask(driver, of("alice", 3), 3).extends(alice[-1])


def test_a_second_user_of_a_stored_response_gets_their_own_instructions():
    driver = Driver("responses")
    first = driver.send(under("Session ID: alice1", WORDY), Reply("Hi!"))
    talk = under("Session ID: bob2", WORDY.assistant("Hi!").user("Go on."))
    assert driver.send(talk, previous_response_id=first.seen.response["id"]).untouched


def test_the_miss_is_blamed_on_the_id_and_not_on_the_clock_ahead_of_it():
    driver = Driver(markers=True)
    ask(driver, "Current time: 10:00\nBe brief.\nSession ID: a1", 0)
    details = "Current time: 10:01\nBe brief.\nSession ID: b2"
    miss = ask(driver, details, 1).event.miss
    assert miss.place.offset == under(details, WORDY).system.index("b2")


@pytest.mark.parametrize(
    ("label", "first", "later", "runs_on"),
    [
        ("Request number", "48213", "99107", False),
        ("Message", "48213", "7", False),
        ("Step", "482", "991", False),
        ("Request number", "48,213", "48,215", True),
        ("Step", "37", "1", True),
        ("Tokens left", "148213", "99107", True),
        ("Date", "1971-04-12", "1985-04-12", False),
        ("The date", "12 April 1971", "3 April 1971", False),
        ("Date", "March 2026", "November 2026", False),
        ("Timestamp", "1500048213", "1700099107", False),
        ("Date", "Thu Dec 31 2026", "Fri Jan 1 2027", True),
        ("Date", "30/11/2026", "1/12/2026", True),
        ("Date", "Sept. 30th, 2026", "Oct. 1st, 2026", True),
        ("Timestamp", "1798207209123", "1798207299500", True),
        ("Time", "23:59", "00:01", True),
        ("Today's date", "2026-04-12", "2026-11-02", True),
        ("Current time", "2026-12-25T10:00:00+05:45", "2026-12-25T10:01:00Z", False),
        ("Current time", "10:00 NZDT", "10:01 EST", False),
        ("Current time", "10:00 UTC+5:45", "10:01 UTC+5:45", True),
    ],
)
@pytest.mark.parametrize("frame", ["{}", "<env>\nWorking directory: /app\n{}\n</env>"], ids=["a line", "in a block"])
def test_a_value_is_inherited_only_from_a_clock_or_counter_that_ran_on(frame, label, first, later, runs_on):
    driver = Driver()
    ask(driver, frame.format(f"{label}: {first}"), 0)
    sent = ask(driver, frame.format(f"{label}: {later}"), 1)
    assert f"{label}: {later}" in sent.text
    assert (f"{label}: {first}" in sent.text) is runs_on
