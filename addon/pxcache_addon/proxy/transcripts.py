"""The items that a WebSocket client has sent and received, from which its whole request can be rebuilt."""

from dataclasses import dataclass, field

from pxcache_core.formats.base import dig, identifier, objects
from pxcache_core.prompt.jsonio import Document, Json, dumps
from pxcache_core.prompt.lru import Lru

_MEMORY = 32 * 2**20  # in bytes, for all transcripts
_LONGEST = 16 * 2**20  # well under the size from which a request is passed on unread
_ENTRY_BYTES = 1024
_DELTA_FIELDS = ("input", "previous_response_id")


@dataclass
class Transcript:
    """A conversation up to one request, and that request's reply as it comes in."""

    items: bytes  # as JSON, with commas between them
    is_delta: bool  # the request leaves earlier items to the provider
    _reply: list[Json] = field(default_factory=list)

    def whole_request(self, frame: Document) -> bytes:
        """Return the request as it would be without `previous_response_id`.

        The items come first, so that the bytes of each request begin with those of the one before.
        """
        others = {name: value for name, value in frame.value.items() if name not in _DELTA_FIELDS}
        return b'{"input":[%b],%b' % (self.items, frame.encode(others)[1:])

    def hear(self, frame: Json) -> None:
        if frame.get("type") == "response.output_item.done":
            self._reply += objects([frame.get("item")])

    def with_reply(self, ending: Json) -> bytes:
        """Return all the items. Some backends leave those of the reply out of its last frame."""
        return _joined(self.items, dumps(self._reply or objects(dig(ending, "response", "output")))[1:-1])


class Transcripts:
    """Holds each socket's conversation up to its last completed response, in a bounded part of memory."""

    def __init__(self) -> None:
        self._latest: Lru[str, tuple[str, bytes]] = Lru(_MEMORY)  # flow id -> response id and items

    def extended(self, socket: str, frame: Document) -> Transcript | None:
        """Return the conversation with a request's items added; None if what precedes them is not known."""
        response, items = self._latest.pop(socket) or ("", b"")
        previous, new = identifier(frame.value.get("previous_response_id")), frame.value.get("input") or []
        if previous not in ("", response) or not isinstance(new, list) or frame.value.get("conversation"):
            return None
        earlier = items if previous else b""
        whole = _joined(earlier, frame.encode(new)[1:-1])
        return Transcript(whole, is_delta=bool(earlier)) if len(whole) <= _LONGEST else None

    def complete(self, socket: str, transcript: Transcript, ending: Json) -> None:
        """Keep a conversation whose reply has ended with the frame `ending`."""
        response, items = identifier(dig(ending, "response", "id")), transcript.with_reply(ending)
        if len(items) <= _LONGEST:
            self._latest.put(socket, (response, items), len(items) + _ENTRY_BYTES)

    def forget(self, socket: str) -> None:
        self._latest.pop(socket)


def _joined(earlier: bytes, later: bytes) -> bytes:
    return b",".join(filter(None, (earlier, later)))
