"""The ledger's list of purged tenants, from which every proxy learns what to erase in its own memory and event log."""

from collections.abc import Sequence
from itertools import count

import msgspec

from pxcache_addon.storage.state import State
from pxcache_core.store.interface import Ledger
from pxcache_core.store.table import tenant_prefix

POLL_S = 1.0  # how often a proxy with tenants reads the list
NOTICE_S = 2 * POLL_S  # from listing a purge to carrying it out

_SCOPE = b"!purges"
_KEYS_PER_READ = 16
_DONE_FILE = "events.purged"


class Purge(msgspec.Struct, frozen=True):
    """One purge of a tenant. It holds a hash in place of the name."""

    prefix: bytes
    time: float  # when it is carried out

    def is_of(self, tenant: str) -> bool:
        return tenant_prefix(tenant) == self.prefix


def announce(ledger: Ledger, purge: Purge) -> None:
    """Add a purge to the list, under the first free number. Raises LedgerError."""
    for number in count(len(announced(ledger))):
        if ledger.add(_SCOPE, {_key(number): msgspec.msgpack.encode(purge)}):
            return


def announced(ledger: Ledger) -> list[Purge]:
    """Return the purges that the ledger lists. Raises LedgerError."""
    found: list[bytes] = []
    while True:
        batch = ledger.read([_key(len(found) + offset) for offset in range(_KEYS_PER_READ)])
        found += batch.values()
        if len(batch) < _KEYS_PER_READ:
            return [msgspec.msgpack.decode(record, type=Purge) for record in found]


def apply_to_log(state: State, purges: Sequence[Purge]) -> int:
    """Take the purged events out of a folder's log, once for each purge, and return their number.

    Raises OSError or UnreadableFile.
    """
    file = state.folder / _DONE_FILE
    done = file.read_bytes().split() if file.exists() else []
    due = [purge for purge in purges if msgspec.json.encode(purge) not in done]
    if not (due and state.folder.is_dir()):
        return 0
    erased = state.log.erase(lambda tenant, time: any(time <= one.time and one.is_of(tenant) for one in due))
    file.touch(mode=0o600)
    with file.open("ab") as lines:
        lines.write(b"".join(msgspec.json.encode(purge) + b"\n" for purge in due))
    return erased


def _key(number: int) -> bytes:
    return b"%b/%d" % (_SCOPE, number)
