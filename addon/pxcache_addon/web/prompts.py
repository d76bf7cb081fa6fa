"""The prompt text that one viewer may read. All prompt text reaches the page through here."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from pxcache_addon.reporting.summary import with_detail
from pxcache_addon.web.recent_texts import Edit, RecentTexts, TextChange
from pxcache_addon.web.viewer import Viewer
from pxcache_core.diagnostics.details import DETAILS, Detail
from pxcache_core.diagnostics.event import Event
from pxcache_core.store.view import CachedLedger, LedgerView

ConversationKey = tuple[str, str]  # a tenant, and the id of one of its conversations


class Prompts:
    """Reads text from the ledger and from memory. For a tenant that the viewer may not read, it finds nothing."""

    def __init__(self, viewer: Viewer, recent: RecentTexts, ledger: CachedLedger) -> None:
        self.viewer = viewer
        self._recent = recent
        self._ledger = ledger

    def detail(self, event: Event) -> Detail:
        """Return the text around a request's break, and its agent's environment."""
        if not self.viewer.may_read(event.tenant):
            return Detail()
        return LedgerView(self._ledger, event.tenant).get(DETAILS, event.id.encode()) or Detail()

    def edits(self, event: Event) -> Sequence[Edit] | None:
        if not self.viewer.may_read(event.tenant):
            return None
        return self._recent.edits(event)

    def change(self, tenant: str, key: bytes) -> TextChange | None:
        if not self.viewer.may_read(tenant):
            return None
        return self._recent.change(tenant, key)

    def titles(self, conversations: Iterable[ConversationKey]) -> dict[ConversationKey, str]:
        """Return the first words typed in each conversation, or else the folder that its agent worked in."""
        titles = {}
        untitled = defaultdict(list)
        for tenant, conversation in conversations:
            if not self.viewer.may_read(tenant):
                continue
            title = self._recent.title(tenant, conversation)
            if title:
                titles[tenant, conversation] = title
            else:
                untitled[tenant].append(conversation.encode())
        for tenant, first_requests in untitled.items():  # a conversation has the id of its first request
            for key, detail in LedgerView(self._ledger, tenant).get_many(DETAILS, first_requests).items():
                if detail.environment.folder:
                    titles[tenant, key.decode()] = with_detail(detail.environment.folder, detail.environment.git_branch)
        return titles
