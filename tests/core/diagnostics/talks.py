"""Conversations that are long enough for every provider's cache, and replies made to order."""

import json
import random
from dataclasses import replace

from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.formats.stream import ReplyReader
from tests.fakes.conversation import Conversation

_WORDS = ("the", "cache", "holds", "a", "prefix", "of", "each", "request", "and", "reads", "it", "back", "for", "less")


def prose(seed, tokens):
    """About that many tokens, in lines that no other seed gives."""
    chosen = random.Random(seed).choices(_WORDS, k=tokens * 5 // 6)
    return "\n".join(" ".join(chosen[at : at + 14]) for at in range(0, len(chosen), 14))


RULES = prose("rules", 5000)


def opened(task="Fix the parser.", system=RULES):
    return Conversation(system).user(task)


def worked(talk, rounds=1, tokens=1500, seed=""):
    """`talk`, with more rounds of a call and its result."""
    for _ in range(rounds):
        name = f"{seed}{len(talk.turns)}"
        talk = talk.tool("Bash", {"command": f"make step{name}"}, prose(name, tokens))
    return talk


def with_turns(talk, start, end, *turns):
    """`talk`, with `turns` in place of those from `start` up to `end`."""
    return replace(talk, turns=(*talk.turns[:start], *turns, *talk.turns[end:]))


def with_result(talk, at, edit):
    [result] = talk.turns[at].results
    return with_turns(talk, at, at + 1, replace(talk.turns[at], results=(replace(result, text=edit(result.text)),)))


def answered(driver, talk, usage, reply=None, counted=None, **options):
    """With a usage that the fake provider would not give."""
    return settled(driver, driver.prepare(talk, **options), usage, reply, counted)


def settled(driver, exchange, usage, reply=None, counted=None):
    reader = ReplyReader(exchange.wire)
    reader.feed(json.dumps({"usage": usage} | (reply or {})).encode())
    return driver.engine.settle(exchange, Outcome(f"at-{driver.clock()}", reader.close(), counted=counted)).event


def chat_usage(total, read):
    return {"prompt_tokens": total, "prompt_tokens_details": {"cached_tokens": read}}
