"""Runs the audit's jobs on several cores."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import cache
from multiprocessing.process import BaseProcess
from typing import NamedTuple, TypeVar

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable

T = TypeVar("T")
R = TypeVar("R")

_BATCHES = 200  # many small jobs go to a worker together

_models = cache(ModelTable)
_tools = cache(ToolCatalog)


class Catalog(NamedTuple):
    """The model and tool tables. It holds only the user's changes, as text, so that it can go to a worker process."""

    model_overrides: str = ""
    tool_overrides: str = ""

    @property
    def models(self) -> ModelTable:
        return _models(self.model_overrides)

    @property
    def tools(self) -> ToolCatalog:
        return _tools(self.tool_overrides)


@contextmanager
def in_parallel(work: Callable[[T], R], jobs: Sequence[T], processes: int) -> Iterator[Iterator[R]]:
    """Give the jobs' results in order, using at most this many processes and no more than there are cores.

    The processes start on entry, and start sooner if that comes before any thread, such as a progress bar's.
    """
    cores = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    processes = min(processes, len(jobs), cores)
    if processes <= 1:
        yield map(work, jobs)
        return
    # A fork need not import anything again, but is safe only on Linux, and while no other thread may hold a lock.
    can_fork = sys.platform == "linux" and threading.active_count() == 1
    context = multiprocessing.get_context("fork" if can_fork else "spawn")
    with ProcessPoolExecutor(processes, context, _start_worker) as pool:
        try:
            yield pool.map(work, jobs, chunksize=1 + len(jobs) // _BATCHES)
        finally:
            pool.shutdown(cancel_futures=True)


def _start_worker() -> None:
    """Make this worker end without a traceback on Ctrl-C, and when its parent is killed."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_after, args=(multiprocessing.parent_process(),), daemon=True).start()


def _exit_after(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)
