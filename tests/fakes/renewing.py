"""Conversations that the plan renews, and what the fake provider bills for their renewals."""

from dataclasses import replace

from pxcache_core.own_requests.renewal import LastRequest
from tests.fakes.clients import KEY
from tests.fakes.conversation import Conversation, render
from tests.fakes.rereading import first_read, reread

WITH_KEY = {"x-api-key": KEY}
READ, WRITE, OUTPUT = 0.001, 1.25, 0.1  # as multiples of the price
MODELS = ("claude-fable-5", "gpt-5.5", "gpt-5.6-sol")


def cheap_to_renew(folder, lifetime="4s", price=10):
    """A state folder whose model table makes entries so cheap to read that a short conversation gets renewals."""
    folder.mkdir(exist_ok=True)
    cache = f'{{ lifetime = "{lifetime}", write = {{ {lifetime} = {WRITE} }}, read = {READ} }}'
    entries = (f'[models."{model}"]\nprice = {price}\noutput = {OUTPUT}\ncache = {cache}\n' for model in MODELS)
    (folder / "models.toml").write_text("".join(entries))
    return folder


def talks(words):
    """The two requests of a conversation: a first request is never renewed."""
    return [turn(Conversation().user(words), f"{words}.py") for turn in (first_read, reread)]


def converse(clients, words, headers=WITH_KEY, turns=slice(None), **fields):
    for talk in talks(words)[turns]:
        request = render(talk, "anthropic", markers=True, stream=True)
        assert clients.post(replace(request, body=request.body | fields), headers=headers).status_code == 200


def renewals(provider):
    """The Messages requests that asked for next to no output."""
    return [seen for seen in provider.requests if seen.body["max_tokens"] <= 1]


def renewed(provider):
    """The opening words of each renewal's conversation."""
    return [seen.body["messages"][0]["content"][0]["text"] for seen in renewals(provider)]


def billed_usd(seen, price):
    if seen.usage is None:
        return 0
    usage = seen.usage
    return (usage.fresh + usage.read * READ + usage.written * WRITE + seen.reply.tokens * OUTPUT) * price / 1e6


def renewal(exchange):
    """The request that would renew an exchange's cache entry, or None if none may be sent."""
    last = LastRequest.of(exchange)
    return last and last.renewal()
