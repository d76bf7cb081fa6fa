import pytest

from pxcache_core.steps.repair import drift, same_tools, update, without_environment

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
    assert update(system(), {}, drift(system(), now)).split("\n") == [LABEL, *lines]


def test_each_change_is_told_once_even_a_change_back():
    told, notes = {}, []
    for branch in ("main", "fix", "fix", "main", "main"):
        current = drift(system(), system(branch=branch))
        notes.append(update(system(), told, current).removeprefix(f"{LABEL}\n"))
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
