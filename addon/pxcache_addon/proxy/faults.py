"""Faults of pxcache's own, caught so that no request hangs and no prompt text reaches a log."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from pxcache_addon.reporting.tracebacks import frames_of
from pxcache_core.prompt.jsonio import Unreadable

T = TypeVar("T")

_logger = logging.getLogger("pxcache.faults")  # the core logs to it too


class Fault(Unreadable):
    """Names an error's type and place, but not its message, which may quote a prompt."""


def contained(work: Callable[[], T]) -> T:
    """Run `work`, and turn any error but Unreadable into a Fault."""
    try:
        return work()
    except Unreadable:
        raise
    except BaseException as error:  # a panic in a Rust library is no Exception
        raise Fault(note(error)) from None


@contextmanager
def swallowed(*kinds: type[Exception]) -> Iterator[None]:
    """Suppress errors of these kinds, but log them for `pxcache_debug`."""
    try:
        yield
    except kinds as error:
        note(error)


def note(error: BaseException) -> str:
    """Log `error` for `pxcache_debug`, and return its type and place in words."""
    _logger.debug("caught a fault", exc_info=error)
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"pxcache failed with {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


def show_tracebacks(is_on: bool) -> None:
    _logger.addFilter(_keep_only_frames)
    _logger.setLevel(logging.DEBUG)
    _logger.disabled = not is_on


def _keep_only_frames(record: logging.LogRecord) -> bool:
    """Replace a record's exception by its types and frames. A logger's filter runs before any handler."""
    lines = [f"pxcache debug: {record.msg}", *frames_of(record.exc_info[1] if record.exc_info else None)]
    record.msg, record.args, record.exc_info = "\n".join(lines), None, None
    record.levelno, record.levelname = logging.WARNING, "WARNING"  # to show at mitmproxy's usual verbosity
    return True
