"""Which clients may be asked to send their whole conversation again, how, and how often.

A request that holds only new items cannot begin an epoch, which changes old turns, and lacks the text for a recall.
Codex answers the error `previous_response_not_found` by opening a new socket and sending all its items. Every client
of Anthropic's threads must answer `thread_not_found` by sending all its messages in a new thread.
"""

import re
from collections.abc import Hashable
from dataclasses import dataclass

from mitmproxy import http

from pxcache_addon.proxy.flows import RequestHeaders
from pxcache_core.prompt.jsonio import Json, dumps
from pxcache_core.prompt.lru import Lru

AFTER_REFUSAL = "The provider refused a request that pxcache had changed, and has forgotten the previous response."

_CODEX = re.compile(r"codex[\w-]{0,40}/(\d{1,6})\.(\d{1,6})\b")
_OLDEST_CODEX = (0, 177)  # the oldest version that was seen to resend
_FIRST_PAUSE = 8  # in requests
_PAUSE_GROWTH = 4
_MOST_THREADS = 4096
_LONGEST_ID = 128


def resend_frame(reason: str, stream_id: str = "") -> bytes:
    """Return the error with which the provider asks a client for its whole conversation."""
    error = {"type": "invalid_request_error", "code": "previous_response_not_found", "param": "previous_response_id"}
    frame: Json = {"type": "error", "status": 400, "error": error | {"message": reason}}
    if stream_id:
        frame["stream_id"] = stream_id
    return dumps(frame)


def thread_not_found(reason: str) -> http.Response:
    """Return the error with which Anthropic asks the client of a thread for its whole conversation."""
    error = {"type": "not_found_error", "message": reason, "details": {"error_code": "thread_not_found"}}
    return http.Response.make(404, dumps({"type": "error", "error": error}), {"content-type": "application/json"})


def is_lost_once_refused(frame: Json) -> bool:
    """Return whether a request continues a response that only the connection holds, which any error evicts."""
    return bool(frame.get("previous_response_id")) and frame.get("store") is False


def resending_thread(upgrade: RequestHeaders) -> str:
    """Return the id of the conversation on a socket, which outlasts it; empty unless its client is known to resend."""
    found = _CODEX.match(upgrade["user-agent"])
    if found is None or (int(found[1]), int(found[2])) < _OLDEST_CODEX:
        return ""
    return upgrade["thread-id"][:_LONGEST_ID]


class AskedOnce:
    """Remembers the responses whose continuation was answered by asking for a resend."""

    def __init__(self) -> None:
        self._responses: Lru[tuple[str, str], bool] = Lru(_MOST_THREADS)

    def is_first(self, tenant: str, response: str) -> bool:
        """Note a response, and return whether it is new. A client that only repeats its request must get through."""
        is_new = self._responses.get((tenant, response)) is None
        self._responses.put((tenant, response), True)
        return is_new


@dataclass
class _ResendPause:
    length: int  # in requests
    left: int


class Backoff:
    """Spaces out the resends of a conversation for as long as they bring no epoch."""

    def __init__(self) -> None:
        self._pauses: Lru[Hashable, _ResendPause] = Lru(_MOST_THREADS)

    def allows(self, thread: Hashable) -> bool:
        """Count one more request, and return whether a resend may be asked for in its place."""
        pause = self._pauses.get(thread)
        if pause is None or not pause.left:
            return True
        pause.left -= 1
        return False

    def note_asked(self, thread: Hashable) -> None:
        """Begin a pause, which is longer than the last. So a client that only repeats its request gets through."""
        last = self._pauses.get(thread)
        length = last.length * _PAUSE_GROWTH if last else _FIRST_PAUSE
        self._pauses.put(thread, _ResendPause(length, length))

    def note_epoch(self, thread: Hashable) -> None:
        """End the pause, since the provider has answered a request that began an epoch."""
        self._pauses.pop(thread)
