"""Ledgers that a test can look into, and those that earlier releases wrote."""

import gzip
import json
from contextlib import closing
from pathlib import Path

from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_addon.storage.postgres.ledger import PostgresLedger
from pxcache_addon.storage.store_url import StoreUrl

SAMPLES = Path(__file__).parents[1] / "samples"


class OpenLedger:
    """The three calls of a ledger over the plain dictionary `records`."""

    def __init__(self):
        self.records = {}

    def read(self, keys):
        return {key: self.records[key] for key in keys if key in self.records}

    def add(self, scope, records):
        is_free = self.records.keys().isdisjoint(records)
        if is_free:
            self.put(scope, records)
        return is_free

    def put(self, scope, records):
        self.records.update(records)


def sample_requests(name):
    """Return the requests that go with a sample ledger, each with the hash of what its release sends for it."""
    return json.loads(gzip.decompress((SAMPLES / f"ledger-v{name}" / "requests.json.gz").read_bytes()))


def sample_ledger(name, folder, store=None):
    """Return a sample ledger as a file in `folder`, or copied from there to the PostgreSQL at the URL `store`."""
    path = folder / "ledger"
    path.write_bytes(gzip.decompress((SAMPLES / f"ledger-v{name}" / "ledger.sqlite3.gz").read_bytes()))
    if store is None:
        return SqliteLedger(path)
    shared = PostgresLedger(StoreUrl.parse(store))
    with closing(SqliteLedger(path)) as local:
        shared.restore(local.dump())
    return shared
