"""`pxcache copy`: moves a state folder's contents into a PostgreSQL store."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import click
from msgspec import structs

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import dir_option, store_option
from pxcache_addon.cli.output import console, note, say
from pxcache_addon.reporting.numbers import counted
from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_addon.storage.folder import state_folder
from pxcache_addon.storage.history import EVENTS_PER_WRITE, History
from pxcache_addon.storage.opening import open_history
from pxcache_addon.storage.state import LEDGER_FILE, State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.diagnostics.event import Event
from pxcache_core.store.table import TENANT_MARK, tenant_prefix


@click.command("copy")
@dir_option
@store_option
@click.option("--tenant", default="", metavar="NAME", help="Make it this tenant's, for proxies that have tenants.")
def command(folder: Path | None, store: StoreUrl | None, tenant: str) -> None:
    """Copy a state folder's ledger and history into a PostgreSQL store, so that its conversations go on there.

    Stop the folder's proxy first. The folder keeps all that it has, and so does the store: it is safe to copy again.
    """
    if store is None:
        raise click.UsageError("name the store with --store or $PXCACHE_STORE")
    from pxcache_addon.storage.postgres.ledger import PostgresLedger

    folder = state_folder(folder)
    with console(stderr=True).status("Copying"), open_history(State(folder), warn=note) as source:
        if not (folder / LEDGER_FILE).exists() and next(_events(source), None) is None:
            raise Failure(f"{folder} holds no ledger and no events")
        with closing(PostgresLedger(store)) as ledger:
            records = ledger.restore(_records(folder, tenant))
        with open_history(State(folder, store)) as target:
            events = target.add(structs.replace(event, tenant=event.tenant or tenant) for event in _events(source))
    say(f"Copied {counted(records.added, 'record')} and {counted(events, 'event')} from {folder} to {store}.")
    if records.differing:
        note(f"The store had its own version of {counted(records.differing, 'record')}, and kept it.")


def _records(folder: Path, tenant: str) -> Iterator[tuple[bytes, float, bytes, bytes]]:
    """Yield the ledger's records, giving those that belong to no tenant to this one."""
    if not (folder / LEDGER_FILE).exists():
        return
    with closing(SqliteLedger(folder / LEDGER_FILE)) as ledger:
        for scope, used, key, value in ledger.dump():
            prefix = b"" if key.startswith(TENANT_MARK) else tenant_prefix(tenant)
            yield prefix + scope, used, prefix + key, value


def _events(history: History) -> Iterator[Event]:
    """Yield a history's events as they were logged, oldest first."""
    last = None
    while True:
        with history.reading() as view:
            events = view.as_logged(EVENTS_PER_WRITE, after=last)
        if not events:
            return
        yield from events
        last = events[-1]
