"""Reads the entries in which recent versions of Claude Code describe each request, apart from the conversation."""

from typing import Any

from msgspec import Struct

from pxcache_addon.offline.fields import as_blocks, seconds
from pxcache_addon.offline.logs.claude_events import RESUME
from pxcache_addon.offline.logs.logged import Head, Logged, Sent
from pxcache_core.diagnostics.miss_facts import Occurred, Occurrence
from pxcache_core.formats.fields import dig

_LONGEST_RETRY_S = 60  # an attempt that failed longer before a request may have renewed the cache for it


class _Shape(Struct):
    tools: Any = None
    system: Any = None


class _Thinking(Struct, frozen=True, gc=False):
    type: Any = None
    budget_tokens: Any = None


class _Params(Struct, gc=False):
    betas: list[str] | None = None
    thinking: _Thinking | None = None


class RequestEntry(Struct, rename="camel", gc=False):
    """The fields of such entries. Every entry has the first two."""

    type: Any = None
    timestamp: Any = None
    id: Any = None
    credential: Any = None
    shape_hash: str | None = None
    shape: _Shape | None = None
    params: _Params | None = None
    thread: Any = None
    # A request's messages are the first `keep` of those of the request `base`, and then those in `tail`.
    base: str | None = None
    keep: int | None = None
    tail: list[Any] | None = None


class Requests:
    """Remembers the entries until the replies come that name them."""

    def __init__(self) -> None:
        self.credential: Any = None  # what pays, in the versions that say
        self.unanswered: dict[str, RequestEntry] = {}  # by id
        self.answered: dict[str, tuple[Sent, int]] = {}  # by id, each with the number of its messages
        self._heads: dict[str | None, Head] = {}  # by shape hash
        self._has_quit = False  # since the main agent's last request

    def note(self, entry: RequestEntry) -> None:
        if entry.type == "api-request":
            self.unanswered[str(entry.id)] = entry
        elif entry.type == "api-request-shape" and entry.shape:
            tools = as_blocks(entry.shape.tools or [], "tools")
            system = as_blocks(entry.shape.system or [], "system")
            self._heads[entry.shape_hash] = Head(tools, system)
        elif entry.type == "api-request-route":
            self.credential = entry.credential
        elif entry.type == "cost-state":  # written when the client quits
            self._has_quit = True

    def describe(self, logged: Logged, request_id: str | None) -> None:
        """Fill in what the entries show of a request."""
        logged.subscription = self.credential == "oauth"
        request = self.unanswered.pop(request_id or "", None)
        if self._has_quit and not logged.subagent:
            self._has_quit = False
            if not (request and request.base):
                logged.occurred = (RESUME, *logged.occurred)
        if request is None:
            return
        params = request.params or _Params()
        sent = logged.sent
        sent.at = seconds(request.timestamp)
        sent.head = self._heads.get(request.shape_hash)
        sent.thinking = params.thinking
        sent.minor_settings = {"account": self.credential, "beta features": params.betas}
        logged.betas = ",".join(params.betas or ())
        self.answered[str(request.id)] = sent, (request.keep or 0) + len(request.tail or ())
        if logged.earlier:
            self._compare(logged, logged.earlier, request)

    def _compare(self, logged: Logged, earlier: Sent, request: RequestEntry) -> None:
        """Fill in how a request differs from the last one that had a reply. Failed attempts may lie between them."""
        if follows_copy(logged) and not logged.compacted:
            logged.occurred = (RESUME, *logged.occurred)
        elif dig(request.thread, "type") == "create":
            logged.occurred += (Occurred(Occurrence.THREAD_RESENT),)
        kept = request.keep or 0
        base = request.base or ""
        while failed := self.unanswered.pop(base, None):
            failed_at = seconds(failed.timestamp) or 0
            if (logged.sent.at or 0) - failed_at > _LONGEST_RETRY_S:
                logged.maybe_renewed = max(logged.maybe_renewed or 0, failed_at)
            kept = min(kept, failed.keep or 0)
            base = failed.base or ""
        answered, messages = self.answered.get(base, (None, 0))
        if answered is earlier:
            logged.only_appended = kept >= messages


def follows_copy(logged: Logged) -> bool:
    """Return whether this is the first request that a fork made itself. It copies replies, but not their requests."""
    is_described = logged.sent.minor_settings is not None
    return is_described and logged.earlier is not None and logged.earlier.minor_settings is None
