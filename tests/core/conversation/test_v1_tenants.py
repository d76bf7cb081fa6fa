"""Tenants go on with the conversations that the release with ledger version 1 began. It wrote the ledgers used here."""

import json
from contextlib import ExitStack, closing
from hashlib import sha256
from urllib.parse import urlsplit

import pytest

from pxcache_core.conversation.request import Request
from pxcache_core.engine import Engine
from pxcache_core.steps.settings import Settings
from pxcache_core.store.interface import LedgerError
from pxcache_core.store.table import TENANT_MARK, tenant_prefix
from tests.fakes.ledgers import sample_ledger, sample_requests

OLD_DATE = b"2026-01-01"  # only the first requests' system prompts had it, so it is text that later ones do not hold


class Released:
    """A ledger of the release, later requests, and the hash of what the release sends for each."""

    def __init__(self, name, ledger):
        self.ledger = ledger
        self.cases = sample_requests(name)

    def send(self, tenant, case, body=None):
        """Each request meets a proxy that has just started."""
        url, body = urlsplit(case["url"]), body or case["body"]
        raw = body if isinstance(body, str) else json.dumps(body, separators=(",", ":"))
        request = Request(url.hostname, url.path, raw.encode(), 10**6, tenant=tenant)
        return Engine(self.ledger).prepare(request, Settings.of("observe"))

    def goes_on(self, tenant, case):
        return sha256(self.send(tenant, case).body).hexdigest() == case["sent_sha256"]

    def drop_unowned(self):
        for scope in {scope for scope, *_ in self.ledger.dump() if not scope.startswith(TENANT_MARK)}:
            self.ledger.purge(scope)

    def stored_for(self, tenant):
        return b"".join(value for scope, _, _, value in self.ledger.dump() if scope.startswith(tenant_prefix(tenant)))


@pytest.fixture
def released(tmp_path):
    with ExitStack() as opened:
        yield lambda name: Released(name, opened.enter_context(closing(sample_ledger(name, tmp_path))))


@pytest.mark.parametrize("order", [1, -1], ids=["forwards", "backwards"])
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        pytest.param("1-replies", [0, 1, 2], id="a fork, a retry and the next turn, with pages and an epoch"),
        pytest.param("1-replies", [3, 4, 5], id="bound thinking"),
        pytest.param("1-replies", [9, 10, 11], id="Gemini, with notes"),
        pytest.param("1-replies", [12, 13, 14], id="a context pack"),
        pytest.param("1-shell", [0, 1], id="shell calls"),
        pytest.param("1-unowned", [0, 1, 2], id="no ids and a steady head, with pages on a gateway"),
        pytest.param("1-unowned", [3, 4], id="a delta and a full resend"),
    ],
)
def test_a_tenant_goes_on_byte_for_byte_from_copies_of_its_own(released, name, numbers, order):
    sample = released(name)
    cases = [sample.cases[number] for number in numbers[::order]]
    assert [sample.goes_on("alice", case) for case in cases] == [True] * len(cases)
    sample.drop_unowned()
    assert [sample.goes_on("alice", case) for case in cases] == [True] * len(cases)
    assert b"made-up" not in sample.stored_for("alice")  # an MCP server's credential, which the release stored


@pytest.mark.parametrize("tenant", ["", "alice"])
def test_deltas_and_gateways_go_on_in_either_store(open_sample, tenant):
    sample = Released("1-unowned", open_sample("1-unowned"))
    assert [sample.goes_on(tenant, case) for case in sample.cases] == [True] * 5


@pytest.mark.parametrize(
    ("name", "number"),
    [
        pytest.param("1", 2, id="counted ids"),
        pytest.param("1-replies", 8, id="long replies"),
        pytest.param("1-replies", 15, id="a counted response id"),
    ],
)
def test_without_a_random_id_a_tenant_gets_no_text_that_it_does_not_hold(released, name, number):
    sample = released(name)
    sent = sample.send("bob", case := sample.cases[number])
    assert (sent.changed, OLD_DATE in sample.stored_for("bob")) == (False, False)
    assert sample.goes_on("", case)


def test_the_same_words_with_other_ids_prove_nothing(released):
    sample = released("1-replies")
    case = sample.cases[5]
    assert not sample.send("bob", case, json.dumps(case["body"]).replace("call_", "call_0")).changed
    assert sample.goes_on("alice", case)


@pytest.mark.parametrize(("name", "first", "second"), [("1-replies", 5, 5), ("1-replies", 5, 3), ("1-unowned", 3, 3)])
def test_a_proof_serves_only_the_first_tenant_to_show_it(released, name, first, second):
    sample = released(name)
    assert sample.goes_on("alice", sample.cases[first])
    assert not sample.send("bob", sample.cases[second]).changed
    assert OLD_DATE in sample.stored_for("alice")
    assert OLD_DATE not in sample.stored_for("bob")


def test_equal_conversations_that_hold_all_their_text_each_go_on(released):
    sample = released("1-unowned")
    assert [sample.goes_on(tenant, sample.cases[2]) for tenant in ("alice", "bob")] == [True, True]


class OnlyTenants:
    """A ledger whose reads fail unless they are all of tenants' records."""

    def __init__(self, ledger):
        self.ledger = ledger
        self.add = ledger.add
        self.put = ledger.put

    def read(self, keys):
        if not all(key.startswith(TENANT_MARK) for key in keys):
            raise LedgerError("the ledger is locked")
        return self.ledger.read(keys)


def test_a_fault_while_it_is_looked_up_does_not_lose_the_conversation(released):
    sample = released("1-replies")
    failing = Released("1-replies", OnlyTenants(sample.ledger))
    assert "the ledger is locked" in failing.send("alice", sample.cases[5]).warnings[0]
    assert sample.stored_for("alice") == b""
    assert sample.goes_on("alice", sample.cases[5])
