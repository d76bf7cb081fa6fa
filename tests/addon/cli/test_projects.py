"""`pxcache report --by project`."""

import json
from dataclasses import replace
from datetime import datetime
from hashlib import sha256

import pytest

from tests.fakes.work import START, busy

SHOP, BLOG = "/home/ann/shop", "/home/ann/my blog"


@pytest.fixture
def work(agent):
    """Plays a conversation in a folder, and gives its requests."""
    driver = agent("anthropic", "observe", markers=True)

    def play(folder, task, turns):
        system = f"You write code.\n<env>\nWorking directory: {folder}\n</env>" if folder else "You write code."
        driver.clock.advance(60)
        opening = replace(START, system=system, turns=()).user(task)
        return [driver.send(busy(opening, done)) for done in range(turns + 1)]

    return play


@pytest.fixture
def projects(pxcache_json):
    def requests_by_project(*options):
        groups = pxcache_json("report", "--by", "project", *options)["by_project"]
        return {name: sums["requests"] for name, sums in groups.items()}

    return requests_by_project


@pytest.mark.parametrize("place", ["folder", "store"])
def test_conversations_add_up_by_their_working_directory(work, projects, pxcache, request, place):
    work(SHOP, "Fix the cart.", 2)
    work(BLOG, "Fix the cart.", 1)
    work(SHOP, "Add a coupon.", 3)
    work("", "Say hello.", 0)
    options = []
    if place == "store":
        options = ["--store", request.getfixturevalue("store")]
        pxcache("copy", *options, "--tenant", "ann")
    assert list(projects(*options).items()) == [(SHOP, 7), (BLOG, 2), ("", 1)]
    assert BLOG in pxcache("report", "--by", "project", *options).stdout


def test_a_folders_name_is_only_in_the_ledger_and_is_shown_only_on_request(work, projects, pxcache, state):
    work(SHOP, "Fix the cart.", 2)
    assert SHOP not in pxcache("report").stdout + pxcache("report", "--json").stdout
    for file in (*state.folder.glob("history*"), state.log.path):
        assert SHOP.encode() not in file.read_bytes()
    state.ledger.close()
    pxcache("purge", "--yes")
    assert projects() == {f"#{sha256(SHOP.encode()).hexdigest()[:8]}": 3}


def test_a_later_conversation_names_those_that_the_ledger_has_forgotten(work, projects, pxcache, state):
    last = work(SHOP, "Fix the cart.", 2)[-1]
    state.ledger.close()
    pxcache("purge", "--yes")
    work(SHOP, "Add a coupon.", 1)
    assert projects() == {SHOP: 5}
    assert projects("--until", datetime.fromtimestamp(last.event.time + 1).isoformat()) == {SHOP: 3}


def test_events_without_the_hash_get_their_project_from_the_ledger(work, projects, state):
    work(SHOP, "Fix the cart.", 2)
    events = [json.loads(line) for line in state.log.path.read_text().splitlines()]
    assert events[0].pop("project_sha256")
    state.log.path.write_text("".join(json.dumps(event) + "\n" for event in events))
    assert projects() == {SHOP: 3}
