"""Answers the two routes that machines read: the health check and the metrics.

They are an app of their own, so that a request that was admitted to the page can never be routed to them.
"""

import json
from functools import cached_property

import flask
from mitmproxy import http

from pxcache_addon.proxy.draining import Draining
from pxcache_addon.proxy.metrics import Metrics
from pxcache_addon.proxy.service import Service
from pxcache_addon.web.hosting import HostedApp
from pxcache_addon.web.viewer import ROOT
from pxcache_core.store.interface import LedgerError

_HEALTH = f"{ROOT}/health"
_METRICS = f"{ROOT}/metrics"
_READY = "ready"
_MOST_THREADS = 8  # health checks that wait for a slow store must not hold up the metrics


class Monitoring:
    def __init__(self, service: Service, metrics: Metrics, draining: Draining) -> None:
        self._service = service
        self._metrics = metrics
        self._draining = draining

    def serves(self, flow: http.HTTPFlow) -> bool:
        return flow.request.path.partition("?")[0].rstrip("/") in (_HEALTH, _METRICS)

    async def serve(self, flow: http.HTTPFlow) -> None:
        await self._app.serve(flow)

    @cached_property
    def _app(self) -> HostedApp:
        app = HostedApp(_MOST_THREADS)
        app.route(_HEALTH, self._health)
        app.route(_METRICS, self._current_metrics)
        return app

    def _current_metrics(self) -> flask.Response:
        from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest  # only a scraped proxy needs it

        return flask.Response(generate_latest(self._metrics.registry), content_type=CONTENT_TYPE_PLAIN_0_0_4)

    def _health(self) -> flask.Response:
        proxy = "stopping" if self._draining.is_stopping else _READY
        store = _READY
        try:
            self._service.state.ledger.check()
        except LedgerError as error:
            store = str(error)
        is_ready = proxy == _READY and store == _READY
        health = json.dumps({"ready": is_ready, "proxy": proxy, "store": store})
        return flask.Response(health, 200 if is_ready else 503, mimetype="application/json")
