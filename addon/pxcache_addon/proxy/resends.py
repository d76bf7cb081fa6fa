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
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.conversation.match import Match
from pxcache_core.conversation.recalls import HistoryNeeded
from pxcache_core.conversation.request import Request
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.prompt.jsonio import Json, dumps
from pxcache_core.prompt.lru import Lru

AFTER_REFUSAL = "The provider refused a request that pxcache had changed, and has forgotten the previous response."
AFTER_CLASH = "The provider refused a continue in a thread that pxcache may have changed."
BACKING_OFF = "the last resend shortened nothing"

_JUST_RESENT = "the client has just been asked to resend"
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

    def is_pausing(self, thread: Hashable) -> bool:
        """Return whether it is too soon to ask for another resend."""
        pause = self._pauses.get(thread)
        return pause is not None and pause.left > 0

    def note_delta(self, thread: Hashable) -> None:
        """Count a request that went out as a delta, which shortens the pause."""
        pause = self._pauses.get(thread)
        if pause and pause.left:
            pause.left -= 1

    def note_asked(self, thread: Hashable) -> None:
        """Begin a pause, which is longer than the last. So a client that only repeats its request gets through."""
        last = self._pauses.get(thread)
        length = last.length * _PAUSE_GROWTH if last else _FIRST_PAUSE
        self._pauses.put(thread, _ResendPause(length, length))

    def reset(self, thread: Hashable) -> None:
        """End the pause and forget its length, as when the provider has answered a request that began an epoch."""
        self._pauses.pop(thread)


class ThreadResends:
    """Decides whether the client of one of Anthropic's threads may be asked to resend.

    A client that is asked twice in a row may give up threads. So after a `thread_not_found`, whether pxcache's or the
    provider's, it is not asked until the provider has taken one of its continues. Only digests are kept.
    """

    def __init__(self) -> None:
        self._backoff = Backoff()
        self._just_asked: Lru[tuple[str, bytes], bool] = Lru(_MOST_THREADS)  # by tenant and conversation
        self._awaited: Lru[tuple[str, bytes], bool] = Lru(_MOST_THREADS)  # by tenant and caller: a resend is due

    def objection(self, request: Request, needed: HistoryNeeded) -> str:
        """Return why the client may not be asked now. If it may, return "" and note that it is."""
        thread = _thread_of(request, needed.match)
        if self._just_asked.get(thread):
            return _JUST_RESENT
        if needed.is_for_epoch:
            if self._backoff.is_pausing(thread):
                return BACKING_OFF
            self._backoff.note_asked(thread)
        self._note_asked(request, thread)
        return ""

    def asks_after_refusal(self, refused: Exchange) -> bool:
        """Return whether a refused continue is to be answered by asking for a resend, and note it if so."""
        thread = _thread_of(refused.request, refused.match)
        if self._just_asked.get(thread):
            return False
        self._note_asked(refused.request, thread)
        return True

    def note_outcome(self, exchange: Exchange, outcome: Outcome) -> None:
        """Learn from how a request ended. One that is not part of a thread is passed over."""
        if not exchange.prompt.in_thread:
            return
        request = exchange.request
        thread = _thread_of(request, exchange.match)
        is_delta = bool(exchange.prompt.continues)
        if is_delta and outcome.status == 404:
            self._note_asked(request, thread)
        elif is_delta and outcome.was_taken:
            self._just_asked.pop(thread)
            self._backoff.note_delta(thread)
        elif outcome.was_taken:
            self._note_create(exchange, thread)

    def _note_asked(self, request: Request, thread: tuple[str, bytes]) -> None:
        self._just_asked.put(thread, True)
        self._awaited.put((request.tenant, request.caller), True)

    def _note_create(self, exchange: Exchange, thread: tuple[str, bytes]) -> None:
        """Note a whole request. A resend looks like a new conversation if its client has changed its first turn."""
        is_opening = not any(block.turn for block in exchange.prompt.blocks[-1:])
        if exchange.changes.epoch or is_opening:  # an earlier conversation may have opened alike
            self._backoff.reset(thread)
        if is_opening:
            self._just_asked.pop(thread)
        elif self._awaited.pop((exchange.request.tenant, exchange.request.caller)) and exchange.match.parent is None:
            self._just_asked.put(thread, True)


def _thread_of(request: Request, match: Match) -> tuple[str, bytes]:
    """Return the tenant and the key of a request's conversation, which stay the same from one thread to the next."""
    if match.parent:
        return request.tenant, match.parent.turn.conversation
    return request.tenant, match.key
