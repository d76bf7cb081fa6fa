"""Creates and migrates pxcache's tables, which are all in the schema `pxcache`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import psycopg

from pxcache_core.store.ledger import LedgerError

_LOCK = int.from_bytes(b"pxcache")  # an advisory lock is named by a number


class Tables(NamedTuple):
    """The tables of the ledger, or those of the history. Each set has a version of its own."""

    name: str
    migrations: Sequence[Sequence[str]]  # the statements that lead to version 1, to version 2, and so on
    error: type[LedgerError]


class Unusable(psycopg.Error):
    """The database answers, and is of no use to this pxcache."""


def migrate(db: psycopg.Connection[Any], tables: Tables) -> None:
    """Bring the tables up to date. Of several processes one does it, in one transaction, and the others wait."""
    if (encoding := db.info.parameter_status("server_encoding")) not in ("UTF8", "SQL_ASCII"):
        raise Unusable(f"its encoding is {encoding}; create the database with ENCODING 'UTF8'")
    if _version(db, tables) == len(tables.migrations):
        return
    with db.transaction():
        db.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")  # to see what the lock's last holder did
        db.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        # IF NOT EXISTS would need the right to create a schema even where an administrator has made this one.
        if not db.execute("SELECT FROM pg_namespace WHERE nspname = 'pxcache'").rowcount:
            db.execute("CREATE SCHEMA pxcache")
        db.execute("CREATE TABLE IF NOT EXISTS pxcache.versions (name text PRIMARY KEY, version integer NOT NULL)")
        for migration in tables.migrations[_version(db, tables) :]:
            for statement in migration:
                db.execute(statement)
        db.execute(
            "INSERT INTO versions VALUES (%s, %s) ON CONFLICT (name) DO UPDATE SET version = excluded.version",
            [tables.name, len(tables.migrations)],
        )


def _version(db: psycopg.Connection[Any], tables: Tables) -> int:
    """Return the version of the stored tables, or 0 if there are none. A newer one than ours is refused."""
    if not db.execute("SELECT FROM pg_tables WHERE schemaname = 'pxcache' AND tablename = 'versions'").rowcount:
        return 0
    found = db.execute("SELECT version FROM pxcache.versions WHERE name = %s", [tables.name]).fetchone()
    version, ours = int(found[0]) if found else 0, len(tables.migrations)
    if version > ours:
        raise Unusable(
            f"it is from a newer pxcache (format {version}; this one reads {ours}) and was left as it is; "
            "upgrade pxcache"
        )
    return version
