"""The addon that exports a span for each request, if `pxcache_otel` is on."""

from collections.abc import Collection
from typing import TYPE_CHECKING

from pxcache_addon.proxy.event_bus import Report
from pxcache_addon.proxy.service import Service

if TYPE_CHECKING:
    from pxcache_addon.operations.spans import SpanExporter


class Tracing:
    """Loads OpenTelemetry only when it is asked for, since it is an extra and slow to import."""

    name = "pxcache-tracing"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._exporter: SpanExporter | None = None
        service.events.deferred.append(self._export)

    def configure(self, updated: Collection[str]) -> None:
        if not self._service.config.otel:
            self.done()
        elif self._exporter is None:
            from pxcache_addon.operations.spans import SpanExporter

            self._exporter = SpanExporter()

    def done(self) -> None:
        if self._exporter:
            self._exporter.close()
        self._exporter = None

    def _export(self, report: Report) -> None:
        if self._exporter:
            self._exporter.export(report)
