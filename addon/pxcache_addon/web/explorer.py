"""The addon that answers the page's requests, and keeps them from the rest of mitmproxy."""

import json

from mitmproxy import http
from mitmproxy.exceptions import AddonHalt
from mitmproxy.proxy import layer

from pxcache_addon.web.door import ROOT, Door
from pxcache_addon.web.status import Status

_OURS = "pxcache_page"  # the key in a flow's metadata


class Explorer:
    name = "pxcache-explorer"

    def __init__(self, status: Status) -> None:
        self._status, self._door = status, Door()

    def next_layer(self, data: layer.NextLayer) -> None:
        self._door.overhear(data.context.client, data.data_client())

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if flow.live and not flow.is_replay and self._door.is_for_page(flow):
            flow.metadata[_OURS], flow.request.stream = True, False
        _hide(flow)

    def request(self, flow: http.HTTPFlow) -> None:
        if _OURS in flow.metadata and flow.response is None:
            if refusal := self._door.refusal(flow):
                flow.response = http.Response.make(403, refusal)
            elif flow.request.path == f"{ROOT}/status":
                flow.response = http.Response.make(
                    200, json.dumps(self._status.as_json()), {"content-type": "application/json"}
                )
            else:
                flow.response = http.Response.make(404)
        _hide(flow)

    def responseheaders(self, flow: http.HTTPFlow) -> None:
        _hide(flow)

    def response(self, flow: http.HTTPFlow) -> None:
        _hide(flow)

    def error(self, flow: http.HTTPFlow) -> None:
        _hide(flow)


def _hide(flow: http.HTTPFlow) -> None:
    """The flow list, the console and `-w` all come later in mitmproxy's chain of addons."""
    if _OURS in flow.metadata:
        raise AddonHalt
