"""Ledger version 1 did not read shell items. What it sent stays as it was, and later items are read as usual."""

import json
from copy import copy
from hashlib import sha256

import pytest

from tests.core.formats.test_shell_calls import body, chunk, send, shell
from tests.fakes.ledgers import sample_requests
from tests.fakes.work import log, passes


@pytest.mark.parametrize("conversation", [0, 1], ids=["only shell calls", "function calls too"])
def test_its_conversation_goes_on_byte_for_byte(open_sample, conversation):
    ledger = open_sample("1-shell")
    case = sample_requests("1-shell")[conversation]
    items = json.loads(case["body"])["input"]
    released = len(items)
    earlier = []
    for _ in range(3):
        items = shell(items, ["make"], chunk(log(0, 40), passes(1)))
        sent = send(items, copy(ledger), now=10**6)  # the library keeps its memory for each ledger object
        assert sha256(body(sent[:released])).hexdigest() == case["sent_sha256"]
        assert sent[: len(earlier)] == earlier
        earlier = sent
    assert "[pxcache" in json.dumps(sent[released:])
