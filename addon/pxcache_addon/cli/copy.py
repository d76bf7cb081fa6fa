from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path

import click
from msgspec import structs

from pxcache_addon.cli import Failure
from pxcache_addon.cli.options import dir_option, store_option
from pxcache_addon.cli.output import console, note, say
from pxcache_addon.history import opening
from pxcache_addon.history.selection import Selection
from pxcache_addon.history.store import EVENTS_PER_WRITE
from pxcache_addon.reporting.summary import counted
from pxcache_addon.storage.events import read_events
from pxcache_addon.storage.folder import state_folder
from pxcache_addon.storage.sqlite import SqliteLedger
from pxcache_addon.storage.state import LEDGER_FILE, State
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_core.diagnostics.event import Event
from pxcache_core.store.session import TENANT_MARK, tenant_prefix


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
    if not ((folder / LEDGER_FILE).exists() or next(_events(folder), None)):
        raise Failure(f"{folder} holds no ledger and no events")
    with console(stderr=True).status("Copying"):
        with closing(PostgresLedger(store)) as ledger:
            records = ledger.restore(_records(folder, tenant))
        with closing(opening.history_of(State(folder, store))) as history:
            events = history.add(structs.replace(event, tenant=event.tenant or tenant) for event in _events(folder))
    say(f"Copied {counted(records.added, 'record')} and {counted(events, 'event')} from {folder} to {store}.")
    if records.differing:
        note(f"The store had its own version of {counted(records.differing, 'record')}, and kept it.")


def _records(folder: Path, tenant: str) -> Iterator[tuple[bytes, float, bytes, bytes]]:
    """Yield the ledger's records, giving those that belong to no tenant to this one."""
    with closing(SqliteLedger(folder / LEDGER_FILE)) as ledger:
        for scope, used, key, value in ledger.dump() if ledger.path.exists() else ():
            prefix = b"" if key.startswith(TENANT_MARK) else tenant_prefix(tenant)
            yield prefix + scope, used, prefix + key, value


def _events(folder: Path) -> Iterator[Event]:
    """Yield the events of the log, which are whole, and then those of the history, which may go back further."""
    return chain(read_events(folder), _in_history(folder))


def _in_history(folder: Path) -> Iterator[Event]:
    """Yield a history's events, oldest first. Some come twice."""
    rest, seen = Selection(), 0
    with opening.of_folder(folder, warn=note) as history:
        while True:
            with history.reading(rest) as view:
                events = view.events(EVENTS_PER_WRITE, seen, newest_first=False)
            yield from events
            if len(events) < EVENTS_PER_WRITE:
                return
            seen = seen + len(events) if events[-1].time == rest.since else 0
            rest = replace(rest, since=events[-1].time)
