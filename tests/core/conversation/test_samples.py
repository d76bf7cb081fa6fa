"""Every release must open the ledgers of those before it, and repeat their forms byte for byte."""

import gzip
import json
from contextlib import closing
from hashlib import sha256
from pathlib import Path

import pytest

from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_addon.storage.database import FORMAT_VERSION
from pxcache_core import transform

SAMPLES = Path(__file__).parents[2] / "samples"
FORMS = {"repeats", "turn_meta", "budget", "image", "mask", "compact_input", "collapse", "repair", "move_environment"}


@pytest.mark.parametrize("version", ["1-replies", *range(1, FORMAT_VERSION + 1)])
def test_a_stored_ledger_still_gives_its_forms(tmp_path, version):
    folder, path, steps = SAMPLES / f"ledger-v{version}", tmp_path / "ledger", set()
    path.write_bytes(gzip.decompress((folder / "ledger.sqlite3.gz").read_bytes()))
    with closing(SqliteLedger(path)) as ledger:
        for case in json.loads(gzip.decompress((folder / "requests.json.gz").read_bytes())):
            sent = transform(case["body"], ledger, now=10**6, url=case["url"], profile="observe")
            assert (sha256(sent.body).hexdigest(), sent.warnings) == (case["sent_sha256"], [])
            steps.update(step for layer in sent.settle({})["layers"] for step in layer.get("steps", ()))
    assert steps >= FORMS | ({"logs", "recall"} if version == 3 else set())
