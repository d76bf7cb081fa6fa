"""The addon that answers the page's requests, and keeps them from the rest of mitmproxy."""

import logging

from mitmproxy import ctx, http
from mitmproxy.exceptions import AddonHalt
from mitmproxy.proxy import layer, mode_specs

from pxcache_addon.proxy.hosts import is_loopback
from pxcache_addon.proxy.service import Service
from pxcache_addon.web.door import ROOT, Door
from pxcache_addon.web.site import Site, answer
from pxcache_addon.web.status import Status
from pxcache_addon.web.store import Store

_OURS = "pxcache_page"  # the key in a flow's metadata
_SERVING_MODES = (mode_specs.RegularMode, mode_specs.UpstreamMode, mode_specs.ReverseMode)


class Explorer:
    name = "pxcache-explorer"

    def __init__(self, service: Service, status: Status, store: Store) -> None:
        self._audience = service.audience
        self._door, self._site = Door(), Site(service, status, store)
        service.audience.in_a_lull.append(lambda report: store.add(report.event, report.exchange, report.findings))

    def next_layer(self, data: layer.NextLayer) -> None:
        self._door.overhear(data.context.client, data.data_client())

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if flow.live and not flow.is_replay and self._door.is_for_page(flow):
            flow.metadata[_OURS], flow.request.stream = True, False
        _hide(flow)

    async def request(self, flow: http.HTTPFlow) -> None:
        if _OURS in flow.metadata and flow.response is None:
            flow.response = await self._respond(flow)
            if flow.request.method == "HEAD":
                flow.response.raw_content = b""
        _hide(flow)

    async def _respond(self, flow: http.HTTPFlow) -> http.Response:
        if refusal := self._door.refusal(flow):
            return answer(403, refusal)
        self._audience.catch_up()
        try:
            return await self._site.respond(flow)
        except Exception:  # left unanswered, the request would go upstream
            logging.getLogger("pxcache").exception("pxcache could not make its page")
            return answer(500, "pxcache could not make this page; the proxy's console says why.")

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        _hide(flow)

    def response(self, flow: http.HTTPFlow) -> None:
        _hide(flow)

    def error(self, flow: http.HTTPFlow) -> None:
        _hide(flow)


def page_address() -> str:
    """Empty if the proxy has no port that a browser on this machine can call."""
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
    """The flow list, the console and `-w` all come later in mitmproxy's chain of addons."""
    if _OURS in flow.metadata:
        raise AddonHalt
