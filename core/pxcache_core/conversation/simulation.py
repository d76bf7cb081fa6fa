"""What engines share when they only price the same requests under different settings, and send none of them."""

from collections.abc import Hashable, Sequence

from pxcache_core.agents.tools import Use
from pxcache_core.conversation.reading import Overlap, Reading, find_overlap, read
from pxcache_core.conversation.request import Request
from pxcache_core.costs.tokens import Measure
from pxcache_core.formats import Route
from pxcache_core.prompt.lru import Lru

MOST_MEASURES = 30_000


class Simulation:
    """Lets the engines of one thread read each request, measure each text and interpret each call only once.

    They decide as any engine does, but leave out the work that hardly bears on a bill. Their pages are laid out and
    not painted, text is estimated where it would be counted, and events do not describe layers or tools. So their
    requests must not be sent.
    """

    def __init__(self) -> None:
        self.measures: Lru[Hashable, Measure] = Lru(MOST_MEASURES)
        self.uses: dict[bytes, Use] = {}  # by chain key
        self._last: Reading | None = None
        self._overlap: Overlap | None = None  # from which `_last` was read

    def find_overlap(self, body: bytes, route: Route, readings: Sequence[Reading]) -> Overlap | None:
        """Return the overlap that another engine has found for this body, if this one has that reading too."""
        overlap = self._overlap
        is_same_body = self._last is not None and self._last.request.body is body
        if is_same_body and overlap and any(reading is overlap.reading for reading in readings):
            return overlap
        return find_overlap(body, route, readings)

    def read(self, request: Request, route: Route, overlap: Overlap | None) -> Reading:
        """Return another engine's reading of this request if it had the same overlap, and otherwise a new one."""
        if self._last is None or self._last.request is not request or self._overlap is not overlap:
            self._last = read(request, route, overlap)
            self._overlap = overlap
        return self._last
