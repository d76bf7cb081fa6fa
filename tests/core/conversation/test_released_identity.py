"""Conversations in which the release with ledger version 2 repaired ids, directories and git state. It wrote them.

Each had three requests under the credential `alice`. The sample has the next three, with the hash of what that release
sends for each and the reply. All that identifies their user holds the word `alice`.
"""

import json
from hashlib import sha256
from urllib.parse import urlsplit

import pytest

from pxcache_core.conversation.request import Request
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.engine import Engine
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.steps.settings import Settings
from tests.fakes.conversation import random_id
from tests.fakes.judge import Judge
from tests.fakes.ledgers import sample_requests

CASES = sample_requests("2-identity")
REPAIRED = [
    "an id for each request",
    "an id that changed once",
    "git state that returns",
    "git state that has returned",
    "a directory that moves",
    "a repository or none",
    "a number that jumps",
]
STEADY = ["an id that changes later", "git state that changes later"]  # only their clocks were repaired


@pytest.fixture
def send(open_sample):
    """`send(case, credential, user)` returns what goes out through a proxy that has just started."""
    ledger = open_sample("2-identity")

    def send(case, credential, user="alice"):
        url = urlsplit(case["url"])
        body = case["body"].replace("alice", user).encode()
        engine = Engine(ledger)
        request = Request(url.hostname, url.path, body, 100, credential=credential)
        exchange = engine.prepare(request, Settings.of("lossless", breakpoints=False))
        reader = ReplyReader(exchange.wire)
        reader.feed(json.dumps(case["reply"] if user == "alice" else {}).encode())  # others get other replies
        engine.settle(exchange, Outcome(random_id((body, credential)), reader.close(), 200))
        return exchange.body

    return send


def requests_of(name, bound=False):
    cases = [case for case in CASES if (case["name"], case["bound"]) == (name, bound)]
    assert len(cases) == 3
    return cases


def is_as_released(sent, case):
    return sha256(sent).hexdigest() == case["sent_sha256"]


@pytest.mark.parametrize(
    ("name", "bound"), [*((name, False) for name in REPAIRED), *((name, True) for name in REPAIRED + STEADY)]
)
def test_it_goes_on_byte_for_byte_and_a_second_user_gets_nothing_of_it(send, name, bound):
    for case in requests_of(name, bound):
        assert b"alice" not in send(case, "bob", "bob")
        sent = send(case, "alice")
        assert is_as_released(sent, case)
        assert Judge().ask("/v1/messages", sent).status == 200


@pytest.mark.parametrize("name", STEADY)
def test_where_nothing_rests_on_it_a_second_user_of_the_same_key_gets_nothing_either(send, name):
    first, *later = requests_of(name)
    assert b"alice" not in send(first, "alice", "bob")
    assert is_as_released(send(first, "alice"), first)
    for case in later:
        assert b"alice" not in send(case, "alice", "bob")


@pytest.mark.parametrize("bound", [False, True])
def test_a_new_credential_goes_on_while_the_personal_details_stay(send, bound):
    for case in requests_of("an id that changed once", bound):
        assert is_as_released(send(case, "renewed"), case)


def test_where_the_ledger_shows_no_credential_the_first_to_continue_it_counts(send):
    for case in requests_of("an unanswered request"):
        assert is_as_released(send(case, "renewed"), case)
        assert b"alice" not in send(case, "alice", "bob")


def test_once_its_own_head_has_gone_out_it_follows_the_rules_of_a_new_conversation(send):
    first, second, _ = requests_of("an id for each request", bound=True)
    for case in (first, second):
        sent = send(case | {"body": case["body"].replace("Be careful.", "Plan only.")}, "alice")
    assert b"alice4" in sent
    assert b"alice3" not in sent
