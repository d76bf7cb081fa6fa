"""Clients that do not only append, and what the fake provider bills them with and without pxcache."""

from dataclasses import replace

from tests.fakes.conversation import Conversation
from tests.fakes.driver import Driver
from tests.fakes.work import WORDY, log, prose

READ, WRITE = 0.1, 1.25
EPHEMERAL = {"cache_control": {"type": "ephemeral"}}


def bill(sent):
    """In plain input tokens, from the provider's own counts."""
    return sum(one.seen.usage.fresh + READ * one.seen.usage.read + WRITE * one.seen.usage.written for one in sent)


def ratio(send, wire_format="anthropic", profile="lossless", **how):
    """What `send(driver)` returns through pxcache, and its bill over that of the client's own requests."""
    direct, sent = (send(Driver(wire_format, name, **how)) for name in ("observe", profile))
    assert all(one.untouched for one in direct)
    return sent, bill(sent) / bill(direct)


def markers(sent):
    return sorted(sent.seen.prompt.markers)


def chatting(turns, talk=WORDY):
    for at in range(turns):
        talk = talk.assistant(f"Noted, {at}.").user(log(f"chat {at}", 20))
    return talk


def windows(talk, rounds=3, *, pinned=True):
    """Each request of `talk`, with only its last rounds and, if `pinned`, its first message."""
    first = talk.turns[0]
    for at, step in enumerate(talk.steps()):
        opening = first if pinned or at <= rounds else replace(first, text=f"{at - rounds} rounds were left out.")
        yield replace(step, turns=(opening, *step.turns[1:][-2 * rounds :]))


def questions(document, count=8, *, system="Answer from the document.", one_block=False):
    """One-shot requests about a document."""
    asked = [f"What does line {at} say?" for at in range(count)]
    start = Conversation(system, ())
    return [start.user(f"{document}\n\n{one}") if one_block else start.user(document).user(one) for one in asked]


def document(seed="document"):
    return prose(seed, 300)


def messages(body):
    return body.get("messages") or body["input"]


def _part(body, text):
    return {"type": "input_text" if "input" in body else "text", "text": text}


def _reminder(body):
    return f"<reminder>There are {len(messages(body))} messages. Keep to the format.</reminder>"


def remind_in_block(body):
    """End the last message with a block that the next request lacks."""
    messages(body)[-1]["content"].append(_part(body, _reminder(body)))


def remind_in_blocks(body):
    remind_in_block(body)
    messages(body)[-1]["content"].append(_part(body, "Be brief."))


def remind_in_marked_block(body):
    remind_in_block(body)
    messages(body)[-1]["content"][-1] |= EPHEMERAL


def remind_under_request_marker(body):
    remind_in_block(body)
    body |= EPHEMERAL


def remind_in_user_message(body):
    messages(body).append({"role": "user", "content": [_part(body, _reminder(body))]})


def remind_in_system_message(body):
    messages(body).append({"role": "system", "content": [_part(body, "Keep to the format.")]})


def remind_in_last_text(body):
    """Add the reminder to the user's own words, as Aider does."""
    messages(body)[-1]["content"][-1]["text"] += f"\n\n{_reminder(body)}"


def remind_now_and_then(body):
    if len(messages(body)) % 3 == 0:
        remind_in_block(body)


def mark_early(body):
    """Mark the system prompt and the first message, as Cline does."""
    body["system"][-1] |= EPHEMERAL
    body["messages"][0]["content"][-1] |= EPHEMERAL


def ask_for_json(body):
    body["output_config"] = {"format": {"type": "json_schema", "schema": {}}}
