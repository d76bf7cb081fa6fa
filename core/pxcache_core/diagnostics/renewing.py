# forwards
from types import SimpleNamespace

from pxcache_core.own_requests import renewing, request

Attempt = request.OwnRequest


class Renewing(renewing.Renewing):
    def settle(self, view, attempt, outcome):
        return SimpleNamespace(event=super().settle(view, outcome), is_hit=self.has_hit)
