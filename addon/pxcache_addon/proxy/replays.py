"""The client's own request in a flow that pxcache has rewritten, and what a user's replay of such a flow sends.

mitmproxy keeps the client's request as the flow's backup, and replays the rewritten one. So pxcache puts the client's
back and treats it as a new request. What the user has edited in the meantime stays as they left it.
"""

from zlib import crc32

from mitmproxy import http

from pxcache_addon.proxy.flows import HANDLED
from pxcache_addon.proxy.outbound import set_body

# Keys in a flow's metadata.
_SENT = "pxcache_sent"  # a checksum of the body that was sent
_HEADERS = "pxcache_headers"  # for each header that pxcache changed, the client's values and the sent ones
_EDITED = "pxcache_edited"  # the body that a user has put in the client's place, by editing the flow and replaying it


def note_rewritten(flow: http.HTTPFlow, client_headers: http.Headers) -> None:
    """Note how a rewritten request leaves, so that a replay can tell pxcache's changes from the user's."""
    headers = flow.request.headers
    changed = {name.decode("latin-1") for name, _ in set(client_headers.fields) ^ set(headers.fields)}
    flow.metadata[_SENT] = checksum(flow.request)
    flow.metadata[_HEADERS] = {name: [client_headers.get_all(name), headers.get_all(name)] for name in changed}


def is_replay_of_call(flow: http.HTTPFlow) -> bool:
    """Return whether a user replays a call that pxcache has handled. Its own requests are replays without an id."""
    return flow.is_replay == "request" and bool(flow.metadata.get(HANDLED))


def start_over(flow: http.HTTPFlow) -> None:
    """Make a replayed flow a request that pxcache has not seen yet."""
    request = flow.request
    original = clients_request(flow).raw_content or b""
    changed_headers = flow.metadata.pop(_HEADERS, {})
    if flow.metadata.pop(_SENT, None) == checksum(request):
        for name, (clients, sent) in changed_headers.items():
            if request.headers.get_all(name) == sent:
                request.headers.set_all(name, clients)
        set_body(request, original)
    elif request.raw_content != original:
        flow.metadata[_EDITED] = request.raw_content
    del flow.metadata[HANDLED]


def clients_request(flow: http.HTTPFlow) -> http.Request:
    """Return a copy of the request as pxcache last got it. The flow stays as it is."""
    request = first_request(flow)
    if _EDITED in flow.metadata:
        request = flow.request.copy()
        request.raw_content = flow.metadata[_EDITED]
    return request


def first_request(flow: http.HTTPFlow) -> http.Request:
    """Return a copy of the request as it was before any change, be it pxcache's or a user's."""
    original = flow.copy()
    original.revert()
    request: http.Request = original.request
    return request


def checksum(request: http.Request) -> int:
    return crc32(request.raw_content or b"")
