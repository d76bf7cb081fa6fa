"""What the page shows of a request beyond its figures. All prompt text reaches the page through here.

Memory has the most, for the recent requests of this process. For any other request, the ledger has the text around
its break, and this proxy's event log may have its layers.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import structs

from pxcache_addon.files.reading import UnreadableFile
from pxcache_addon.reporting.changes import Change
from pxcache_addon.reporting.recent import Request, Store
from pxcache_addon.storage.event_search import logged_layers
from pxcache_addon.web.viewer import Viewer
from pxcache_core.diagnostics.branches import Relation
from pxcache_core.diagnostics.diagnoser import DETAILS, Detail
from pxcache_core.diagnostics.event import Event, LayerReport
from pxcache_core.ledger.view import CachedLedger
from pxcache_core.ledger.view import LedgerView as Session
from pxcache_core.prompt.blocks import Kind
from pxcache_core.prompt.layers import BlockFingerprint

Owned = tuple[str, str]  # a tenant, and the id of one of its conversations


class Prompts:
    """Gives one viewer the text that they may read, and nothing for the rest."""

    def __init__(self, viewer: Viewer, recent: Store, ledger: CachedLedger, folder: Path) -> None:
        self._viewer, self._recent, self._ledger, self._folder = viewer, recent, ledger, folder

    def request(self, event: Event, earlier: Event | None) -> Request | None:
        """Return all that is still known of a request, given the one that it was compared with."""
        if not self._viewer.may_read(event.tenant):
            return None
        held = self.in_memory(event)
        if held and (event.client is None or (held.layers and held.earlier is not None)):
            return held
        detail = Session(self._ledger, event.tenant).get(DETAILS, event.id.encode()) or Detail()
        whole = structs.replace(event, layers=self._logged(event))
        before = self._logged(earlier) if earlier and whole.layers else []
        is_comparable = event.relation is not Relation.CONTINUES and bool(before or not event.compared_with)
        layers = _fingerprints(whole.layers) if is_comparable else None
        return Request(whole, detail, layers, _fingerprints(before), edits=None)

    def in_memory(self, event: Event) -> Request | None:
        held = self._recent.request(event.id) if self._viewer.may_read(event.tenant) else None
        return held if held and (held.event.tenant, held.event.time) == (event.tenant, event.time) else None

    def change(self, tenant: str, key: bytes) -> Change | None:
        return self._recent.change(tenant, key) if self._viewer.may_read(tenant) else None

    def titles(self, conversations: Iterable[Owned]) -> dict[Owned, str]:
        """Return the first words typed in each conversation, or else the folder that its agent worked in."""
        titles = {talk: self._recent.title(*talk) for talk in conversations if self._viewer.may_read(talk[0])}
        untitled: dict[str, list[bytes]] = defaultdict(list)
        for (tenant, name), title in titles.items():
            untitled[tenant] += [] if title else [name.encode()]
        for tenant, names in untitled.items():  # a conversation has the id of its first request
            for key, detail in Session(self._ledger, tenant).get_many(DETAILS, names).items():
                folder, branch = detail.environment.folder, detail.environment.git_branch
                titles[tenant, key.decode()] = f"{folder} ({branch})" if folder and branch else folder
        return titles

    def _logged(self, event: Event) -> list[LayerReport]:
        with suppress(UnreadableFile):  # the recorder reports a damaged log
            return logged_layers(self._folder, event) if event.client else []
        return []


def _fingerprints(layers: Sequence[LayerReport]) -> list[BlockFingerprint]:
    """Return as much of each block's fingerprint as the log holds, which is enough to pair two requests."""
    return [
        BlockFingerprint(
            *(one.section, one.index, one.role, Kind(one.kind), one.name, one.sha256.encode()),
            ident=0,
            chars=one.chars,
            tokens=0,
            turn=0,
            origin=at,
            marker=None,
            held=False,
        )
        for at, one in enumerate(layers)
    ]
