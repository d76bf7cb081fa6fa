"""Shows the events that tests make as people would see them, so that no kind of event breaks a view unnoticed.

Every event goes through the console's line and, with its last layers, the text of `pxcache inspect`. Drawing the page
takes much longer, so that and the other views get only an event that has a `feature` which no earlier one had.
"""

from itertools import count

import msgspec
from msgspec import structs

from pxcache_addon.launch.tally import Tally
from pxcache_addon.reporting.inspection import inspection
from pxcache_addon.reporting.summary import one_line
from pxcache_addon.storage.opening import history_of
from pxcache_addon.storage.state import State
from pxcache_addon.web import flow_view, view
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.query import Query
from pxcache_addon.web.recent_texts import RecentTexts
from pxcache_addon.web.viewer import LOCAL_USER
from pxcache_core.diagnostics.event import Event
from pxcache_core.store.interface import MemoryLedger
from pxcache_core.store.view import CachedLedger

_LAST_ITEMS = 20  # of a list that are looked at
_NAMES = {"kind", "outcome", "relation", "cause", "trigger", "section", "steps", "basis", "direct_basis", "format"}
_KEYED_BY_USERS = {"tags", "sent", "missing_glyphs", "chars_by_bucket", "chars_per_token"}


class Display:
    def __init__(self, folder):
        self.history = history_of(State(folder))
        self._seen = set()
        self._numbers = count()

    def show(self, event, exchange=None, diagnosis=None):
        brief = structs.replace(event, layers=event.layers[-_LAST_ITEMS:])
        assert event.id in one_line(event)
        assert event.id in inspection(brief, diagnosis and diagnosis.detail)
        found = {(event.kind, event.outcome, feature) for feature in features(msgspec.to_builtins(brief))}
        if not found <= self._seen:
            self._show_everywhere(structs.replace(event, id=f"shown{next(self._numbers)}"), exchange)
            self._seen |= found

    def show_log(self, path):
        if not path.is_file():
            return
        for line in path.read_bytes().splitlines():
            try:
                event = msgspec.json.decode(line, type=Event)
            except ValueError:
                continue  # some tests damage the log
            self.show(event)

    def _show_everywhere(self, event, exchange):
        assert flow_view.marker_of(event)
        assert event.id in inspection(event, every_layer=True)
        tally = Tally()
        tally.add(event)
        assert tally.outcome({"certificate_refused_hosts": [], "tunnelled_hosts": []}, {}).headline
        recent = RecentTexts()
        if exchange:
            recent.add(event, exchange)
        self.history.add([event])
        prompts = Prompts(LOCAL_USER, recent, CachedLedger(MemoryLedger()))
        scene = view.Scene(LOCAL_USER, Query(request=event.id), "balanced", 8080)
        assert f"Request {event.id}" in view.render(scene, self.history, prompts)


def features(value, path=""):
    """Yields each field of an event, with its value if that is one of a few names, or else whether it is set."""
    name = path.rpartition(".")[2]
    if isinstance(value, dict) and value and name not in _KEYED_BY_USERS:
        for field, inner in value.items():
            yield from features(inner, f"{path}.{field}")
    elif isinstance(value, list | tuple) and value:
        for item in value[-_LAST_ITEMS:]:
            yield from features(item, path)
    elif name in _NAMES and isinstance(value, str):
        yield path, value
    else:
        yield path, None if value is None else bool(value)


current = None  # the test session's Display; scripts use the fakes without one
