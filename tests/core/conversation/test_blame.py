"""A refusal gets one try without all that is new, and a refused marker or note does not end the caching."""

import pytest

from tests.fakes.driver import BOUND, Driver, reply_to
from tests.fakes.script import Status
from tests.fakes.work import WORDY, at_minute, busy, read, source


def ask(driver, turn, *, is_refused=lambda exchange: False, ticks=False):
    """Send one step of a tool loop as the proxy does, and return the answered request and whether it took two tries."""
    talk = busy(WORDY, turn, 2, thinks=True)
    reply = reply_to(talk, busy(talk, 1, 2, thinks=True))
    exchange = driver.prepare(at_minute(turn if ticks else 0, talk))
    was_refused = is_refused(exchange)
    if was_refused:
        driver.deliver(exchange, Status(400))
        exchange = driver.engine.retract(exchange, 400)
        assert not is_refused(exchange)
    sent = driver.deliver(exchange, reply)
    driver.remember(talk, sent.seen)
    return sent, was_refused


def has_marker(exchange):
    return b"cache_control" in exchange.body or b"cachePoint" in exchange.body


def ends_in_note(exchange):
    return exchange.blocks[-1].text.startswith("[pxcache")


@pytest.mark.parametrize("wire_format", ["anthropic", "converse"])
@pytest.mark.parametrize("refused_turn", [1, 3], ids=["the first marker", "a later one"])
def test_caching_goes_on_after_one_marker_was_refused(wire_format, refused_turn):
    driver = Driver(wire_format, "lossless")
    for turn in range(refused_turn):
        ask(driver, turn)
    assert ask(driver, refused_turn, is_refused=has_marker)[1]
    driver.restart()
    marked, following = (ask(driver, refused_turn + more)[0] for more in (1, 2))
    assert following.seen.usage.read == marked.seen.usage.total


def test_markers_that_are_always_refused_are_tried_ever_more_rarely():
    driver = Driver(profile="lossless")
    assert [turn for turn in range(30) if ask(driver, turn, is_refused=has_marker)[1]] == [1, 2, 7, 24]


def test_an_accepted_marker_ends_the_run_of_refusals():
    driver = Driver(profile="lossless")
    for turn in range(8):
        _, was_refused = ask(driver, turn, is_refused=has_marker if turn % 2 else lambda _: False)
        assert was_refused == bool(turn % 2)


@pytest.mark.parametrize("model", [BOUND, "claude-fable-5"])
@pytest.mark.parametrize("refused_turn", [1, 3], ids=["the first note", "a later one"])
def test_a_refused_note_is_left_out_and_the_next_request_tells_the_time(model, refused_turn):
    driver = Driver(profile="lossless", model=model, markers=True)
    before = [ask(driver, turn, ticks=True)[0] for turn in range(refused_turn)][-1]
    again, was_refused = ask(driver, refused_turn, is_refused=ends_in_note, ticks=True)
    following, _ = ask(driver, refused_turn + 1, ticks=True)
    assert was_refused
    assert again.extends(before)
    assert following.extends(again)
    assert following.blocks[-1].text.endswith(f"10:{refused_turn + 1:02}")


def test_where_notes_are_always_refused_the_clients_own_clock_goes_out():
    driver = Driver(profile="lossless", markers=True)
    sent = [ask(driver, turn, is_refused=ends_in_note, ticks=True) for turn in range(5)]
    assert [was_refused for _, was_refused in sent] == [False, True, True, False, False]
    assert "Current time: 10:04" in sent[-1][0].text
    assert "[pxcache" not in sent[-1][0].text


def test_bound_thinking_keeps_its_head_however_many_notes_are_refused():
    driver = Driver(profile="lossless", model=BOUND, markers=True)
    sent = [ask(driver, turn, is_refused=ends_in_note, ticks=True)[0] for turn in range(6)]
    assert sent[-1].extends(sent[0])


def test_a_second_try_that_the_client_sends_is_the_one_that_the_proxy_made():
    driver = Driver(profile="lossless")
    for turn in range(3):
        ask(driver, turn, ticks=True)
    talk = at_minute(3, read(read(busy(WORDY, 3, 2, thinks=True), "a.py", source(1)), "a.py", source(1)))
    again = driver.engine.retract(driver.send(talk, Status(400)).exchange, 400)
    driver.restart()
    assert driver.prepare(talk).body == again.body
    assert not has_marker(again)
    assert not ends_in_note(again)


def test_a_side_request_gets_a_second_try_too():
    driver = Driver(profile="lossless", markers=True)
    before, _ = ask(driver, 0, ticks=True)
    refused = driver.send(at_minute(1, busy(WORDY, 1, 2, thinks=True)), Status(400), auxiliary=True)
    again = driver.deliver(driver.engine.retract(refused.exchange, 400))
    assert ends_in_note(refused.exchange)
    assert again.extends(before)
    assert again.blocks[-1].kind == "result"


def test_a_token_count_gets_a_second_try_too():
    driver = Driver(profile="lossless", markers=True)
    counted = driver.count(read(read(WORDY, "a.py", source(1)), "a.py", source(1)))
    assert not counted.untouched
    assert driver.deliver(driver.engine.retract(counted.exchange, 400)).untouched
