"""Faults of pxcache's own, caught so that no request hangs and no prompt text reaches a log."""

import logging
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

from pxcache_addon.reporting.tracebacks import frames_of
from pxcache_core.prompt.jsonio import Unreadable

T = TypeVar("T")

_logger = logging.getLogger("pxcache.faults")  # the core logs to it too


class Fault(Unreadable):
    """Names an error's type and place, but not its message, which may quote a prompt."""


class FaultPoint(StrEnum):
    """The moments of an exchange at which tests make the proxy fail, stall or die."""

    BEFORE_SEND = "before-send"  # the forms are stored, and the request has not left
    IN_REPLY = "in-reply"  # a chunk of the reply has come
    BEFORE_LOG = "before-log"  # the reply is settled, and its event is not logged
    IN_LISTENER = "in-listener"  # the event is logged, and is being passed on


def reach(point: FaultPoint) -> None:
    """Do nothing. Tests replace this function to plant a fault at `point`."""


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
    """Turn on or off the tracebacks of `pxcache_debug`."""
    _logger.addFilter(_keep_only_frames)
    _logger.setLevel(logging.DEBUG)
    _logger.disabled = not is_on


def _keep_only_frames(record: logging.LogRecord) -> bool:
    """Replace a record's exception by its types and frames. A logger's filter runs before any handler."""
    error = record.exc_info[1] if record.exc_info else None
    record.msg = "\n".join([f"pxcache debug: {record.msg}", *frames_of(error)])
    record.args = None
    record.exc_info = None
    record.levelno = logging.WARNING  # to show at mitmproxy's usual verbosity
    record.levelname = "WARNING"
    return True
