"""Answers the two routes that machines read: the health check and the metrics."""

import asyncio
import json

from mitmproxy import http
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from pxcache_addon.operations.draining import Draining
from pxcache_addon.operations.metrics import Metrics
from pxcache_addon.proxy.service import Service
from pxcache_addon.web.access_guard import ROOT
from pxcache_addon.web.site import answer
from pxcache_core.ledger.interface import LedgerError

_HEALTH, _METRICS = f"{ROOT}/health", f"{ROOT}/metrics"
_READY = "ready"


class Monitoring:
    def __init__(self, service: Service, metrics: Metrics, draining: Draining) -> None:
        self._service, self._metrics, self._draining = service, metrics, draining

    def serves(self, flow: http.HTTPFlow) -> bool:
        return _path_of(flow) in (_HEALTH, _METRICS)

    async def respond(self, flow: http.HTTPFlow) -> http.Response:
        if flow.request.method not in ("GET", "HEAD"):
            return answer(405, "This address takes only GET and HEAD.", allow="GET, HEAD")
        if _path_of(flow) == _HEALTH:
            return await self._health()
        return answer(200, generate_latest(self._metrics.registry), CONTENT_TYPE_PLAIN_0_0_4)

    async def _health(self) -> http.Response:
        proxy, store = "stopping" if self._draining.is_stopping else _READY, _READY
        try:
            await asyncio.to_thread(self._service.state.ledger.check)
        except LedgerError as error:
            store = str(error)
        is_ready = proxy == store == _READY
        health = json.dumps({"ready": is_ready, "proxy": proxy, "store": store})
        return answer(200 if is_ready else 503, health, "application/json")


def _path_of(flow: http.HTTPFlow) -> str:
    return flow.request.path.partition("?")[0].rstrip("/")
