"""Runs the audit's jobs on several cores, and passes their progress on."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from multiprocessing.process import BaseProcess
from multiprocessing.queues import SimpleQueue
from typing import NamedTuple, TypeVar

from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable

T = TypeVar("T")
R = TypeVar("R")

Advance = Callable[[], None]  # tells of one step of the work

_BATCHES = 200  # many small jobs go to a worker together

_steps: "SimpleQueue[bool]"  # in a worker, to the process that started it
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


def in_parallel(work: Callable[[T, Advance], R], jobs: Sequence[T], processes: int, advance: Advance) -> Iterator[R]:
    """Yield the jobs' results in order, using at most this many processes and no more than there are cores."""
    cores = getattr(os, "process_cpu_count", os.cpu_count)() or 1
    processes = min(processes, len(jobs), cores)
    if processes <= 1:
        yield from (work(job, advance) for job in jobs)
        return
    context = multiprocessing.get_context("spawn")  # a fork would inherit the locks of the progress bar's thread
    steps: SimpleQueue[bool] = context.SimpleQueue()
    relay = threading.Thread(target=_relay, args=(steps, advance), daemon=True)
    relay.start()
    with ProcessPoolExecutor(processes, context, _start_worker, (steps,)) as pool:
        yield from pool.map(partial(_run, work), jobs, chunksize=1 + len(jobs) // _BATCHES)
    steps.put(False)
    relay.join()


def _relay(steps: "SimpleQueue[bool]", advance: Advance) -> None:
    while steps.get():
        advance()


def _start_worker(steps: "SimpleQueue[bool]") -> None:
    """Make this worker end without a traceback on Ctrl-C, and when its parent is killed."""
    global _steps
    _steps = steps
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_exit_after, args=(multiprocessing.parent_process(),), daemon=True).start()


def _exit_after(parent: BaseProcess) -> None:
    parent.join()
    os._exit(1)


def _run(work: Callable[[T, Advance], R], job: T) -> R:
    return work(job, partial(_steps.put, True))
