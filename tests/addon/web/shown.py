"""A Driver whose events reach the page's memory, the event log and the history, as they do in the proxy."""

import html
import re

import msgspec

from pxcache_addon.history.sqlite import open_history
from pxcache_addon.reporting.recent import Store
from pxcache_addon.storage.event_log import EventLog
from pxcache_addon.web import view
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.query import Query
from pxcache_addon.web.viewer import LOCAL_USER
from tests.fakes.driver import Driver


class Watched(Driver):
    """Without a `folder`, only memory is filled."""

    def __init__(self, *arguments, store=None, folder=None, **options):
        self.store, self.reports, self.folder = store or Store(), [], folder
        self.history = folder and open_history(folder)
        super().__init__(*arguments, **options)

    def restart(self):
        super().restart()
        settle = self.engine.settle

        def settle_and_store(exchange, ended):
            diagnosis = settle(exchange, ended)
            self.reports.append((diagnosis.event, exchange, diagnosis))
            self.store.add(*self.reports[-1])
            if self.folder:
                EventLog(self.folder).append(msgspec.json.encode(diagnosis.event))
                self.history.add([diagnosis.event])
            return diagnosis

        self.engine.settle = settle_and_store

    def prompts(self, viewer=LOCAL_USER):
        return Prompts(viewer, self.store, self.engine.ledger, self.folder)

    def page(self, viewer=LOCAL_USER, **query):
        return view.render(view.Scene(viewer, Query(**query), "balanced", 8080), self.history, self.prompts(viewer))

    def words(self, viewer=LOCAL_USER, **query):
        return " ".join(html.unescape(re.sub(r"<[^>]*>", "", self.page(viewer, **query))).split())
