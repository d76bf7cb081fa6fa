"""Ledger version 1 did not read shell items. What it sent stays as it was, and later items are read as usual."""

import gzip
import json
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest

from pxcache_addon.sqlite_ledger import SqliteLedger
from tests.core.formats.test_shell_calls import body, chunk, send, shell
from tests.fakes.work import log, passes

RELEASED = Path(__file__).parents[2] / "samples" / "ledger-v1-shell"


@pytest.mark.parametrize("conversation", [0, 1], ids=["only shell calls", "function calls too"])
def test_its_conversation_goes_on_byte_for_byte(tmp_path, conversation):
    path = tmp_path / "ledger"
    path.write_bytes(gzip.decompress((RELEASED / "ledger.sqlite3.gz").read_bytes()))
    case = json.loads(gzip.decompress((RELEASED / "requests.json.gz").read_bytes()))[conversation]
    items = json.loads(case["body"])["input"]
    released = len(items)
    earlier = []
    for _ in range(3):
        items = shell(items, ["make"], chunk(log(0, 40), passes(1)))
        with closing(SqliteLedger(path)) as ledger:
            sent = send(items, ledger, now=10**6)
        assert sha256(body(sent[:released])).hexdigest() == case["sent_sha256"]
        assert sent[: len(earlier)] == earlier
        earlier = sent
    assert "[pxcache" in json.dumps(sent[released:])
