"""A client that sends deltas is asked to resend just when its whole request would begin an epoch."""

import pytest

from pxcache_core.conversation.recalls import HistoryNeeded
from tests.fakes.driver import DAY, Driver, reply_to
from tests.fakes.script import Reply, Status
from tests.fakes.work import busy, digest_ids, long_talk

OPTIONS = {"mask_window": 2, "fold_window": 2, "expected_turns": 60}


class Resending:
    """A client that continues each response by its id, and sends its whole conversation when it is asked to."""

    def __init__(self, profile="balanced", **options):
        self.driver = Driver("responses", profile, **options)
        self.driver.flags = {"can_resend": True, "resends_for_epoch": True}
        self.how = {}
        self.asked = []

    def send(self, step, talk):
        try:
            sent = self.driver.send(step, reply_to(step, talk), **self.how)
            self.asked.append(False)
        except HistoryNeeded as needed:
            sent = self.driver.send(step, reply_to(step, talk))
            self.asked.append(needed.is_for_epoch)
        self.how = {"previous_response_id": sent.seen.response["id"]}
        return sent


@pytest.mark.parametrize("profile", ["balanced", "max"])
def test_it_is_asked_at_the_turns_at_which_whole_requests_begin_epochs(profile):
    talk, client = long_talk(24), Resending(profile, **OPTIONS)
    sent = [client.send(step, talk) for step in talk.steps()]
    whole = Driver("responses", profile, **OPTIONS).play(talk)
    assert any(client.asked)
    assert client.asked == [one.event.epoch is not None for one in sent]
    assert client.asked == [one.event.epoch is not None for one in whole]


def test_a_cold_cache_is_a_reason_for_an_epoch():
    talk, client = long_talk(6), Resending(mask_window=2)
    *earlier, last = talk.steps()
    for step in earlier:
        client.send(step, talk)
    assert not any(client.asked)
    client.driver.clock.advance(2 * DAY)
    assert client.send(last, talk).event.epoch.trigger == "cold"


def test_a_conversation_whose_earlier_turns_are_lost_is_not_asked_for_them():
    talk, client = long_talk(12), Resending(**OPTIONS)
    for number, step in enumerate(talk.steps()):
        if number == 1:
            client.driver.restart()
        sent = client.send(step, talk)
    assert not any(client.asked)
    assert sent.event.no_epoch == "the provider holds the history"


def test_a_request_that_misses_anyway_begins_an_epoch_that_was_not_foreseen():
    def insert_text(body):
        body["messages"][1]["content"].insert(0, {"type": "text", "text": "Edited."})

    def last_event(edit):
        talk = long_talk(10)
        driver = Driver(markers=True, mask_window=6, expected_turns=3)
        *earlier, last = talk.steps()
        for step in earlier:
            driver.send(step, reply_to(step, talk))
        return driver.send(last, reply_to(last, talk), edit=edit).event

    assert last_event(None).no_epoch == "does not pay yet"
    assert last_event(insert_text).epoch.trigger == "pays"


def test_a_resend_is_reviewed_even_at_a_turn_that_is_not_due():
    talk, client = long_talk(25), Resending(fold=False)
    *earlier, last = talk.steps()
    for step in earlier:
        client.send(step, talk)
    client.driver.configure("balanced", **OPTIONS)
    assert (
        client.driver.prepare(last, **client.how).changes.no_epoch
        == "the cache is warm, and shortening is weighed only every few turns"
    )
    assert client.driver.send(last).event.epoch


@pytest.mark.parametrize("was_answered", [False, True])
def test_the_resend_of_a_delta_is_a_new_turn_unless_the_delta_was_answered(was_answered):
    talk, client = long_talk(9), Resending(fold=False)
    *earlier, last = talk.steps()
    for step in earlier:
        client.send(step, talk)
    driver = client.driver
    driver.send(last, Reply("Done.") if was_answered else Status(404), **client.how)
    driver.configure("balanced", **OPTIONS)
    driver.clock.advance(DAY)
    resent = driver.send(last)
    assert bool(digest_ids(resent.text)) != was_answered
    driver.restart()
    assert driver.send(last).blocks == resent.blocks
    assert driver.send(busy(last, 1)).extends(resent)


def test_after_a_restart_a_resend_lets_later_deltas_lead_to_an_epoch_again():
    talk, client = long_talk(24), Resending(**OPTIONS)
    steps = talk.steps()
    for step in steps[:2]:
        client.send(step, talk)
    client.driver.restart()
    client.driver.send(steps[2], Status(404), **client.how)
    client.how = {}
    for step in steps[2:]:
        client.send(step, talk)
    assert any(client.asked)


def test_deltas_teach_the_size_of_what_is_left_out_as_whole_requests_do():
    drawing = {"image_results": True, "image_all_models": True}
    talk, client = long_talk(20, 150), Resending("lossless", **drawing)
    delta = [client.send(step, talk) for step in talk.steps()][-1]
    whole = Driver("responses", "lossless", **drawing).play(talk)[-1]
    assert delta.pictures
    assert delta.event.bill.direct_tokens == pytest.approx(whole.event.bill.direct_tokens, rel=0.005)
