"""A Driver whose events reach the page's store, as they do in the proxy."""

import html
import re

from pxcache_addon.web import view
from pxcache_addon.web.store import Store
from tests.fakes.driver import Driver


class Watched(Driver):
    def __init__(self, *arguments, store=None, **options):
        self.store, self.reports = store or Store(), []
        super().__init__(*arguments, **options)

    def restart(self):
        super().restart()
        settle = self.engine.settle

        def settle_and_store(exchange, ended):
            findings = settle(exchange, ended)
            self.reports.append((findings.event, exchange, findings))
            self.store.add(*self.reports[-1])
            return findings

        self.engine.settle = settle_and_store


def words_on_page(store, **query):
    scene = view.Scene(store.overview(), "1", "balanced", 0.0, 8080, False, (), ())
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", view.render(store, scene, query))).split())
