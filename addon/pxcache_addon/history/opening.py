"""Gives a command a history that is up to date, whether or not it may write to the state folder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from pxcache_addon.history.logs import LogFollower, read_file
from pxcache_addon.history.sqlite import SqliteHistory
from pxcache_addon.history.store import History, HistoryError
from pxcache_addon.storage.event_log import open_log_file
from pxcache_addon.storage.state import State

Progress = Callable[[Iterator[int]], object]  # runs an import, given the number of new events in each batch


def history_of(state: State) -> History:
    """Return the history in the state's store, or else in its folder. It is opened, or made, on first use."""
    if state.store is None:
        return History(SqliteHistory(state.folder))
    from pxcache_addon.history.postgres import PostgresHistory

    return History(PostgresHistory(state.store))


def of_state(
    state: State, progress: Progress = sum, warn: Callable[[str], None] = print
) -> AbstractContextManager[History]:
    """Yield the history in the state's store, which its proxies keep up to date, or else that `of_folder`."""
    return closing(history_of(state)) if state.store else of_folder(state.folder, progress, warn)


@contextmanager
def of_folder(folder: Path, progress: Progress = sum, warn: Callable[[str], None] = print) -> Iterator[History]:
    """Yield a state folder's history with all that its logs hold. After a fault, that is a temporary copy."""
    own = SqliteHistory(folder)
    with closing(History(own)) as history:
        try:
            progress(LogFollower(history, folder).batches())
            if is_usable := own.path.exists():
                with history.reading():
                    pass
        except HistoryError as error:
            warn(f"{error} This report reads the event log without storing it.")
            is_usable = False
        if is_usable:
            yield history
            return
        with _temporary() as copy:
            if own.path.exists():
                with suppress(HistoryError):
                    own.copy_to(copy)
            progress(LogFollower(History(copy), folder).batches())
            yield History(copy)


@contextmanager
def of_logs(paths: Sequence[Path], progress: Progress = sum) -> Iterator[History]:
    """Yield a temporary history of these log files, and of the logs in these folders."""
    with _temporary() as scratch:
        history = History(scratch)
        for path in paths:
            if path.is_dir():
                progress(LogFollower(history, path).batches())
            else:
                with open_log_file(path) as file:
                    progress(read_file(history, file, path))
        yield history


@contextmanager
def _temporary() -> Iterator[SqliteHistory]:
    with TemporaryDirectory(prefix="pxcache-") as folder, closing(SqliteHistory(Path(folder))) as scratch:
        yield scratch
