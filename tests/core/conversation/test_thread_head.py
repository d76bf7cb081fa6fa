"""A thread's tools and system prompt are fixed, also for a client that repeats them in every request."""

from tests.fakes.driver import Driver, reply_to
from tests.fakes.work import WORDY, run


def test_a_drawn_head_goes_out_the_same_in_each_request_of_a_thread():
    driver = Driver("anthropic", "max", markers=True)
    talk = run(WORDY, "ls", "a.py")
    first = driver.send(WORDY, reply_to(WORDY, talk), edit=lambda body: body.update(thread={"type": "create"}))

    def go_on(body):
        body["thread"] = {"type": "continue", "previous_message_id": first.seen.response["id"]}
        del body["messages"][:-1]

    second = driver.send(talk, edit=go_on)
    assert first.pictures
    assert (second.body["system"], second.body["tools"]) == (first.body["system"], first.body["tools"])
