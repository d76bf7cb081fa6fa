"""A Driver whose events reach the page's memory and the history, as they do in the proxy."""

import html
import re

from pxcache_addon.storage.opening import history_of
from pxcache_addon.storage.state import State
from pxcache_addon.web import view
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.query import Query
from pxcache_addon.web.recent_texts import RecentTexts
from pxcache_addon.web.viewer import LOCAL_USER
from pxcache_core.diagnostics.layer_sharing import EventShortener
from tests.fakes.driver import Driver


class Watched(Driver):
    """Without a `folder`, only memory is filled."""

    def __init__(self, *arguments, recent=None, folder=None, **options):
        self.recent = recent or RecentTexts()
        self.reports = []
        self.history = folder and history_of(State(folder))
        self._shortener = EventShortener()
        super().__init__(*arguments, **options)

    def deliver(self, *arguments, **options):
        sent = super().deliver(*arguments, **options)
        self.reports.append((sent.event, sent.exchange))
        self.recent.add(sent.event, sent.exchange)
        if self.history:
            self.history.add([self._shortener.shorten(sent.event)])
        return sent

    def prompts(self, viewer=LOCAL_USER):
        return Prompts(viewer, self.recent, self.engine.ledger)

    def page(self, viewer=LOCAL_USER, **query):
        return view.render(view.Scene(viewer, Query(**query), "balanced", 8080), self.history, self.prompts(viewer))

    def words(self, viewer=LOCAL_USER, **query):
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", self.page(viewer, **query))).split())
