"""What a test can tell the fake provider to do with a request: a Reply, or one of these faults."""

import threading
from dataclasses import dataclass, field

from pxcache_addon.demo import Call, Reply

__all__ = ["DEFAULT_REPLY", "PATIENCE", "Call", "Die", "ErrorEvent", "Hold", "Reply", "Status", "Verbatim"]

DEFAULT_REPLY = Reply("All done here.")
PATIENCE = 60  # seconds before a wait that should have ended counts as a failure


@dataclass(frozen=True)
class Verbatim(Reply):
    """A reply that ends in `parts`: content blocks of Messages, or output items of Responses.

    A call of Messages may have `partial_json`, which is how a stream spells its input.
    """

    parts: tuple[dict, ...] = ()


@dataclass(frozen=True)
class Status:
    """Any status, unbilled. A string becomes the message of the format's error body; a dict or bytes go as given."""

    status: int
    body: str | dict | bytes = "Scripted failure"
    headers: dict = field(default_factory=dict)


@dataclass(frozen=True)
class ErrorEvent:
    """A 200 and `after` events, then the format's error event. For streamed requests."""

    reply: Reply = DEFAULT_REPLY
    after: int = 1
    message: str = "Overloaded"


@dataclass(frozen=True)
class Die:
    """The connection drops after `after` events, or halfway through an unstreamed body."""

    reply: Reply = DEFAULT_REPLY
    after: int = 1


@dataclass(frozen=True)
class Hold:
    """The reply pauses after `after` events, or before an unstreamed body, until `release` is called."""

    reply: Reply = DEFAULT_REPLY
    after: int = 1
    _reached: threading.Event = field(default_factory=threading.Event, repr=False)
    _released: threading.Event = field(default_factory=threading.Event, repr=False)

    def wait_until_held(self):
        assert self._reached.wait(PATIENCE), "no request reached the hold"

    def release(self):
        self._released.set()

    def pause(self):
        self._reached.set()
        if not self._released.wait(PATIENCE):
            raise ConnectionAbortedError("the hold was never released")
