import pytest

from pxcache_core.agents.environment import Environment, describe_environment, segments, steady

GIT = 'gitStatus: a snapshot\nCurrent branch: main\n\nStatus:\n M a.py\n?? "b c.py"\n\nRecent commits:\n1a2b3c4 Fix it'


@pytest.mark.parametrize(
    ("one", "other", "alike"),
    [
        ("Now: 2026-12-25T09:59:00Z", "Now: 2027-01-01T10:00:00.123+01:00", True),
        ("Today's date: Fri Dec 25 2026", "Today's date: Sat Jan 2 2027", True),
        ("It is Wednesday, September 9th, 2026, 9:05 AM.", "It is Friday, May 1st, 2027, 11:30 pm.", True),
        ("At 9:00:01\u202fAM", "At 1:00:01\u202fPM", True),
        ("It is December 2026.", "It is January 2027.", True),
        ("Clock 1798207209.123", "Clock 1798207299.5", True),
        ("On 25/12/2026", "On 1 Jan 2027", True),
        ("Run 123e4567-e89b-12d3-a456-426614174000", "Run 00000000-0000-0000-0000-000000000000", True),
        ("At commit 1a2b3c4, 1798207209", "At commit 9f8e7d6, 1798207299", True),
        ("sessionId: k3x", "sessionId: 77", True),
        ("Use at most 3 tools", "Use at most 30 tools", False),
        ("Decimals 2", "Decimals 4", False),
        ("mode_id: plan", "mode_id: build", False),
        ("2026-12-25: ask first", "2026-12-26: never ask", False),
    ],
)
def test_only_dates_times_and_ids_are_blanked(one, other, alike):
    assert (steady(one) == steady(other)) is alike


@pytest.mark.parametrize(
    ("block", "after"),
    [
        ("<env>\nPlatform: linux\n</env>", "Never push."),
        ("  <git_status>clean</git_status>\r", "Never push."),
        ("# Environment\nYou have been invoked here:\n - Platform: linux", "\n- Never push."),
        (GIT, "Plan mode is on."),
        (None, "<env>\nNever push."),
        (None, "<env>\nPlatform: linux\n</env> Never push."),
        (None, "See the <env> block\n</env>"),
    ],
)
def test_a_block_never_takes_in_the_instructions_around_it(block, after):
    text = "\n".join(filter(None, ["Be careful.", block, after]))
    parts = list(segments(text))
    assert [part.text for part in parts if part.is_block] == [block] * bool(block)
    assert "\n".join(part.text for part in parts) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            f"<env>\r\nWorking directory: /a b\r\nPlatform: linux\r\nToday's date: Fri Dec 25 2026\r\n</env>\n{GIT}",
            Environment("/a b", "main", "linux", "Fri Dec 25 2026"),
        ),
        ("- **Workspace Directories:**\n  - /a b\n  - /c\n", Environment("/a b")),
        ("<cwd>/a</cwd><current_date>2026-12-25</current_date>", Environment("/a", date="2026-12-25")),
        ("Be careful.", Environment()),
    ],
)
def test_the_environment_is_parsed_for_reports(text, expected):
    assert describe_environment(text) == expected
