from contextlib import closing

import pytest

from pxcache_addon.storage.opening import history_of
from pxcache_addon.storage.state import State
from pxcache_addon.storage.store_url import StoreUrl


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, tmp_path_factory):
    """Returns a function that opens one empty history, once for each call, as several proxies would."""
    store = StoreUrl.parse(request.getfixturevalue("store")) if request.param == "postgres" else None
    state = State(tmp_path_factory.mktemp("history"), store)
    return lambda: history_of(state)


@pytest.fixture
def history(connect):
    with closing(connect()) as opened:
        yield opened


@pytest.fixture
def first_ledger_tables(postgres, store):
    """Gives the store the ledger's tables as their first release made them."""
    tables = """
        SET ROLE team;
        CREATE SCHEMA pxcache;
        CREATE TABLE versions (name text PRIMARY KEY, version integer NOT NULL);
        INSERT INTO versions VALUES ('ledger', 1);
        CREATE TABLE scopes (
            id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
            name bytea UNIQUE NOT NULL,
            used double precision NOT NULL
        );
        CREATE TABLE records (key bytea PRIMARY KEY, scope bigint NOT NULL, value bytea NOT NULL);
        CREATE INDEX records_by_scope ON records (scope);
    """
    postgres.run(tables, store)
