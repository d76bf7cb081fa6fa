"""Bedrock refuses a cache point after most documents, and two messages of one role in a row."""

import pytest

from tests.fakes.driver import BOUND, DAY, Driver
from tests.fakes.work import WORDY, busy, long_talk


@pytest.mark.parametrize("kind", ["csv", "txt", "xlsx", "pdf"])
def test_a_turn_that_ends_in_a_document_gets_a_valid_cache_point_and_caching_goes_on(kind):
    def attach(body):
        document = {"format": kind, "name": "orders", "source": {"bytes": "aWQsYW1vdW50"}}
        for message in body["messages"][4:5]:
            message["content"].append({"document": document})

    talk = busy(busy(WORDY, 1).assistant("Done.").user("Add these up."), 2)
    sent = Driver("converse", "lossless", edit=attach).play(talk)
    parts = [next(iter(part)) for part in sent[2].body["messages"][-1]["content"]]
    assert parts == (["text", "document", "cachePoint"] if kind == "pdf" else ["text", "cachePoint", "document"])
    assert all(one.event.warnings == [] for one in sent)
    assert sent[3].seen.usage.read > sent[1].seen.usage.total
    assert sent[4].seen.usage.read == sent[3].seen.usage.total


@pytest.mark.parametrize("markers", [False, True])
def test_roles_still_alternate_when_a_reply_of_nothing_but_reasoning_is_dropped(markers):
    options = {"collapse": False, "mask_window": 2, "expected_turns": 50}
    driver = Driver("converse", "max", model=BOUND, markers=markers, **options)
    talk = busy(long_talk(thinks=True).assistant("", thinking="Hm.").user("Well?"), 2, thinks=True)
    driver.play(talk)
    driver.clock.advance(DAY)
    dropped, *later = driver.play(busy(talk.assistant("Done.").user("Go on."), 3, thinks=True))
    assert not any(block.kind == "thinking" for block in dropped.blocks)
    assert "Well?" in dropped.text
    assert later[-1].extends(dropped)
