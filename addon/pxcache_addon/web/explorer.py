"""The addon that answers the page's requests, and keeps them from the rest of mitmproxy."""

from mitmproxy import ctx, http
from mitmproxy.exceptions import AddonHalt
from mitmproxy.proxy import layer, mode_specs

from pxcache_addon.proxy import faults
from pxcache_addon.proxy.hosts import is_loopback
from pxcache_addon.proxy.service import Service
from pxcache_addon.reporting.recent import Store
from pxcache_addon.web.access_guard import ROOT, AccessGuard, Refused
from pxcache_addon.web.monitoring import Monitoring
from pxcache_addon.web.site import Site, answer
from pxcache_addon.web.status import Status

_OURS = "pxcache_page"  # the key in a flow's metadata
_SERVING_MODES = (mode_specs.RegularMode, mode_specs.UpstreamMode, mode_specs.ReverseMode)


class Explorer:
    name = "pxcache-explorer"

    def __init__(self, service: Service, status: Status, store: Store, monitoring: Monitoring) -> None:
        self._service, self._events, self._console = service, service.events, service.console
        self._guard, self._site = AccessGuard(service), Site(service, status, store)
        self._monitoring = monitoring
        service.events.deferred.append(lambda report: store.add(report.event, report.exchange, report.diagnosis))

    def next_layer(self, data: layer.NextLayer) -> None:
        self._guard.overhear(data.context.client, data.data_client())

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if flow.live and not flow.is_replay and self._guard.is_for_page(flow):
            flow.metadata[_OURS], flow.request.stream = True, False
            if self._service.config.has_tenants or self._monitoring.serves(flow):
                flow.response = None  # these have their own rules, in place of those for signing in and relaying
        _hide(flow)

    async def request(self, flow: http.HTTPFlow) -> None:
        if _OURS in flow.metadata and flow.response is None:
            flow.response = await self._respond(flow)
            if flow.request.method == "HEAD":
                flow.response.raw_content = b""
        _hide(flow)

    async def _respond(self, flow: http.HTTPFlow) -> http.Response:
        try:
            if self._monitoring.serves(flow):
                self._guard.admit_scraper(flow)
                return await self._monitoring.respond(flow)
            viewer = self._guard.viewer(flow)
            self._events.catch_up()
            return await self._site.respond(flow, viewer)
        except Refused as refusal:
            return answer(refusal.status, str(refusal), **refusal.headers)
        except Exception as error:  # left unanswered, the request would go upstream
            self._console.warn_once(f"{faults.note(error)}, so it could not make its page")
            return answer(500, "pxcache could not make this page; the proxy's console says why.")

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        _hide(flow)

    def response(self, flow: http.HTTPFlow) -> None:
        _hide(flow)

    def error(self, flow: http.HTTPFlow) -> None:
        _hide(flow)


def page_address() -> str:
    """Return the page's URL, or "" if a local browser can reach no port of the proxy."""
    servers = [
        server for server in ctx.master.addons.get("proxyserver").servers if isinstance(server.mode, _SERVING_MODES)
    ]
    addresses = {
        ({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port): None
        for server in servers
        for host, port, *_ in server.listen_addrs
    }
    for host, port in sorted(addresses, key=lambda address: ":" in address[0]):
        if is_loopback(host):
            return f"http://{f'[{host}]' if ':' in host else host}:{port}{ROOT}"
    return ""


def _hide(flow: http.HTTPFlow) -> None:
    """Stop later addons, so that the page's requests stay out of the flow list, the console and `-w`."""
    if _OURS in flow.metadata:
        raise AddonHalt
