"""Questions about one document, one after another and all at once, through a real proxy."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fakes.conversation import render
from tests.fakes.habits import EPHEMERAL, document, questions
from tests.fakes.script import PATIENCE, Hold


def asked(count, seed="document", *, marked=False):
    requests = [render(talk, "anthropic") for talk in questions(document(seed), count)]
    for request in requests if marked else ():
        request.body["messages"][0]["content"][0] |= EPHEMERAL
    return requests


def paid(provider):
    return ["read" if seen.usage.read else "write" if seen.usage.written else "plain" for seen in provider.requests]


def test_each_question_learns_from_the_one_just_answered(provider, clients):
    for request in asked(4):
        clients.post(request)
    assert paid(provider) == ["plain", "write", "read", "read"]


@pytest.mark.parametrize(("marked", "first"), [(True, ["write"]), (False, ["plain", "write"])])
def test_parallel_questions_wait_for_the_one_that_writes(proxy, provider, clients, marked, first):
    proxy.set(pxcache_hold_seconds=str(PATIENCE))
    holds, requests = [Hold() for _ in first], asked(5, first, marked=marked)  # the proxy remembers what is warm
    provider.queue(*holds)
    with ThreadPoolExecutor(len(requests)) as threads:
        replies = [threads.submit(clients.post, request) for request in requests]
        holds[-1].wait_until_held()
        clients.post(render(questions(document("another"))[0], "anthropic"))  # it overtakes those that wait
        assert paid(provider) == [*first, "plain"]
        for hold in holds:
            hold.release()
    assert [reply.result().status_code for reply in replies] == [200] * 5
    assert paid(provider) == [*first, "plain", *["read"] * (5 - len(first))]


def test_by_default_nothing_waits(provider, clients):
    first, second = asked(2, marked=True)
    provider.queue(hold := Hold())
    with ThreadPoolExecutor(1) as threads:
        threads.submit(clients.post, first)
        hold.wait_until_held()
        assert clients.post(second).status_code == 200
        hold.release()
