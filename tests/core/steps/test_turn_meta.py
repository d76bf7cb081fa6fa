from hashlib import sha256

import pytest

from tests.fakes.conversation import FORMATS, Conversation
from tests.fakes.driver import Driver


def meta(branch, tag="turn_meta"):
    return f"<{tag}>\nbranch: {branch}\n{'open file: src/a.py ' * 9}\n</{tag}>"


def reference(block, name="TURN_META_REF"):
    return f'<{name} sha="{sha256(block.encode()).hexdigest()[:16]}" original_chars="{len(block)}" />'


def sent_for(texts, wire_format="anthropic", **options):
    talk = Conversation()
    for text in texts:
        talk = talk.user(text).assistant("Yes")
    blocks = Driver(wire_format, "lossless", **options).play(talk)[-1].blocks
    return [block.text for block in blocks if block.role == "user"]


A, B = meta("a"), meta("b")


@pytest.mark.parametrize("wire_format", FORMATS)
def test_an_unchanged_block_is_a_reference_and_a_changed_one_the_new_original(wire_format):
    sent = sent_for([f"{block}\nGo on" for block in (A, A, B, B, A)], wire_format)
    assert sent == [f"{block}\nGo on" for block in (A, reference(A), B, reference(B), A)]


def test_the_tags_are_an_option():
    state = meta("a", "state")
    assert sent_for([f"{A}\n{state}"] * 2, turn_meta_tags=("state",))[1] == f"{A}\n{reference(state, 'STATE_REF')}"


def test_a_mention_of_the_tag_does_not_hide_a_change():
    texts = [A, f"What is <turn_meta>?\n{B}", A]
    assert sent_for(texts) == texts


def test_a_quoted_copy_stays_as_it_was_typed():
    assert sent_for([A, f"Explain {A}\n{A}"])[1] == f"Explain {A}\n{reference(A)}"


@pytest.mark.parametrize("block", ["<turn_meta>shorter than its reference</turn_meta>", A.removesuffix(">")])
def test_a_tiny_or_unclosed_block_is_left(block):
    assert sent_for([block, block]) == [block, block]
