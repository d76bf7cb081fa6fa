"""The state folder: the ledger, the event log, and the user's own model and tool tables."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from pxcache_addon.files.reading import UnreadableFile, read_text
from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_addon.storage.event_log import EventLog
from pxcache_addon.storage.folder import state_folder
from pxcache_addon.storage.store_url import StoreUrl
from pxcache_addon.storage.waiting import wait_until

if TYPE_CHECKING:
    from pxcache_addon.storage.postgres.ledger import PostgresLedger
    from pxcache_core.agents.tools import ToolCatalog
    from pxcache_core.catalog.models import ModelTable
    from pxcache_core.engine import Engine

T = TypeVar("T")

LEDGER_FILE = "ledger.sqlite3"
MODELS_FILE = "models.toml"
TOOLS_FILE = "tools.toml"


class State:
    """Gives access to the state folder, opening files on first use. With a `store`, the ledger is there instead.

    The engine and its tables are imported on first use too, so that commands which only read the state start quickly.
    """

    def __init__(self, folder: Path | str | None = None, store: StoreUrl | None = None) -> None:
        self.folder = state_folder(folder)
        self.store = store
        self.ledger = _ledger_in(store) if store else SqliteLedger(self.folder / LEDGER_FILE)
        self.log = EventLog(self.folder)

    @property
    def place(self) -> str:
        """Where the ledger and the history are, in words that hold no password."""
        return str(self.store or self.folder)

    @property
    def has_ledger(self) -> bool:
        """Whether the ledger can be read without making a file."""
        return not isinstance(self.ledger, SqliteLedger) or self.ledger.path.exists()

    def engine(self) -> "Engine":
        """Build an engine. Raises UnreadableFile if one of the user's tables is invalid."""
        from pxcache_core.engine import Engine

        return Engine(self.ledger, self.models(), self.tools(), wait_until if self.store else None)

    def models(self) -> "ModelTable":
        from pxcache_core.catalog.models import ModelTable

        return self._table(MODELS_FILE, ModelTable)

    def tools(self) -> "ToolCatalog":
        from pxcache_core.agents.tools import ToolCatalog

        return self._table(TOOLS_FILE, ToolCatalog)

    def overrides(self, name: str) -> str:
        path = self.folder / name
        return read_text(path) if os.path.exists(path) else ""  # noqa: PTH110 (Path.exists raises on a closed folder)

    def _table(self, name: str, build: Callable[[str], T]) -> T:
        from pxcache_core.catalog.tables import TableError

        try:
            return build(self.overrides(name))
        except TableError as error:
            raise UnreadableFile(self.folder / name, str(error)) from None


def _ledger_in(store: StoreUrl) -> "PostgresLedger":
    from pxcache_addon.storage.postgres.ledger import PostgresLedger

    return PostgresLedger(store)
