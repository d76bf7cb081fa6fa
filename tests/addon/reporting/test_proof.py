"""The holdout's draw, and the statistics of both reports on made-up models whose harm is known."""

import random

import pytest

from pxcache_addon.reporting.proof import Draw, HoldoutReport, ShadowReport
from pxcache_core.own_requests import shadow
from tests.fakes.conversation import Conversation
from tests.fakes.driver import BOUND, Driver
from tests.fakes.rereading import is_pointer, reread
from tests.fakes.work import passes, run

TRIALS = 100


def checks(pick, harm, conversations=40):
    """The model picks one of two actions, and `budget` makes it take a third, in some conversations more often."""
    report = ShadowReport()
    for conversation in range(conversations):
        own = pick.choice([0, 2 * harm])
        for step in ["budget", "repeats"] * 5:
            actions = pick.choices("ab", [4, 1], k=3)
            actions[0] = "c" if step == "budget" and pick.random() < own else actions[0]
            report.add(str(conversation), shadow.compare("", (step,), actions))
    return report.by_step


def test_the_shadow_check_finds_the_harmful_step_and_its_intervals_hold():
    results = [checks(random.Random(seed), 0.4) for seed in range(TRIALS)]
    for step, truth in (("budget", 0.4 * (0.8**2 + 0.2**2)), ("repeats", 0)):
        assert sum(r[step].excess.low <= truth <= r[step].excess.high for r in results) >= 90
    assert sum(r["budget"].verdict == "changes the next action" for r in results) >= 90
    assert sum(r["repeats"].verdict == "changes the next action" for r in results) <= 6
    assert checks(random.Random(0), 0.4, conversations=5)["all"].verdict == "too little data"


def holdout(pick, conversations):
    """Treated conversations cost 0.6 as much a request, and take a third request in each typed turn."""
    draws = []
    for number in range(conversations):
        group, factor, requests = ("treated", 0.6, 3) if number % 2 else ("held_out", 1, 2)
        usd, typed = factor * pick.expovariate(1), pick.randint(1, 3)
        draws.append(Draw(group, typed, 0, usd * requests * typed, 0, 0, requests * typed, 0))
    return HoldoutReport(draws).comparisons


def test_the_holdouts_intervals_hold():
    results = [holdout(random.Random(seed), 160) for seed in range(TRIALS)]
    gaps = [result["input_usd"].difference for result in results]
    assert sum(gap.low <= 3 * 0.6 - 2 <= gap.high for gap in gaps) >= 90
    assert (results[0]["requests"].difference.value, results[0]["requests"].verdict) == (1, "higher")
    assert holdout(random.Random(0), 40)["requests"].verdict == "too little data"


def test_a_share_of_conversations_is_held_out_by_a_keyed_draw():
    driver = Driver(holdout_percent=25)

    def groups(key):
        return [driver.prepare(Conversation().user(f"{key} {n}"), credential=key).turn.group for n in range(200)]

    assert 30 <= groups("one").count("held_out") <= 70
    drawn = {Driver(holdout_percent=50).prepare(Conversation().user("Hi"), credential=k).turn.group for k in "abcdefgh"}
    assert drawn == {"held_out", "treated"}


@pytest.mark.parametrize(("percent", "group"), [(100, "held_out"), (1e-9, "treated")])
def test_a_conversation_keeps_its_group_and_both_count_rereads_alike(percent, group):
    driver, talk = Driver(holdout_percent=percent), reread()
    sent = driver.play(talk.steps()[0])
    driver.configure("balanced", holdout_percent=1e-9 if percent == 100 else 100)
    driver.restart()
    sent += driver.play(talk)
    assert (sent[-1].untouched, is_pointer(sent[-1].results[-1])) == (group == "held_out", group == "treated")
    counted = [(one.event.holdout.group, one.event.holdout.typed, one.event.holdout.repeated_results) for one in sent]
    assert counted == [(group, True, 0), (group, False, 0), (group, False, 0), (group, False, 1)]


def test_a_change_ahead_of_bound_thinking_cannot_be_checked():
    talk = run(run(Conversation().user("Go"), "pytest -v", passes(1), thinking="Look."), "ls", "a", thinking="Next.")
    driver = Driver(model=BOUND)
    *_, cut, bound = driver.play(talk)
    session = driver.engine.session(cut.exchange.request)
    assert [shadow.obstacle(session, one.exchange, one.event) for one in (cut, bound)] == [None, "bound thinking"]
