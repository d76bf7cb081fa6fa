"""The state folder: the ledger, the event log, and the user's own model and tool tables."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import platformdirs

from pxcache_addon.event_log import EventLog
from pxcache_addon.files import UnreadableFile, read_text
from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_core.engine import Engine
from pxcache_core.models import ModelTable
from pxcache_core.tables import TableError
from pxcache_core.tools import Toolbook

T = TypeVar("T")

MODELS_FILE = "models.toml"
TOOLS_FILE = "tools.toml"


def state_folder(chosen: Path | str | None = None) -> Path:
    folder = chosen or os.environ.get("PXCACHE_DIR") or platformdirs.user_state_path("pxcache", appauthor=False)
    return Path(folder).expanduser().absolute()


class State:
    """Nothing is created or opened until it is used."""

    def __init__(self, folder: Path | str | None = None) -> None:
        self.folder = state_folder(folder)
        self.ledger = SqliteLedger(self.folder / "ledger.sqlite3")
        self.log = EventLog(self.folder)

    def engine(self) -> Engine:
        """Raises UnreadableFile if one of the user's tables is not valid, as do `models` and `tools`."""
        return Engine(self.ledger, self.models(), self.tools())

    def models(self) -> ModelTable:
        return self._table(MODELS_FILE, ModelTable)

    def tools(self) -> Toolbook:
        return self._table(TOOLS_FILE, Toolbook)

    def overrides(self, name: str) -> str:
        path = self.folder / name
        return read_text(path) if os.path.exists(path) else ""  # noqa: PTH110 (Path.exists raises on a closed folder)

    def _table(self, name: str, build: Callable[[str], T]) -> T:
        try:
            return build(self.overrides(name))
        except TableError as error:
            raise UnreadableFile(self.folder / name, str(error)) from None
