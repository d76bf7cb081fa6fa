"""The client's own request in a flow that pxcache has rewritten, and what a user's replay of such a flow sends.

mitmproxy keeps the client's request as the flow's backup, and replays the rewritten one. So pxcache puts the client's
back and treats it as a new request. A user edits the rewritten request too, so their edits are carried over to the
client's, one top-level field at a time.
"""

from zlib import crc32

from mitmproxy import http

from pxcache_addon.proxy import codings
from pxcache_addon.proxy.flows import HANDLED
from pxcache_addon.proxy.outbound import set_body
from pxcache_core.prompt.jsonio import Document, Json, Unreadable, dumps, parse

# Keys in a flow's metadata.
_SENT = "pxcache_sent"  # a checksum of the body that was sent; None if that was the client's own
_FIELDS = "pxcache_fields"  # a checksum of each top-level field of that body
_HEADERS = "pxcache_headers"  # for each header that pxcache changed, the client's values and the sent ones
_EDITED = "pxcache_edited"  # the body that a user has put in the client's place, by editing the flow and replaying it


def note_rewritten(flow: http.HTTPFlow, body: Json, client_headers: http.Headers) -> None:
    """Note how a rewritten request leaves, so that a replay can tell pxcache's changes from the user's."""
    headers = flow.request.headers
    changed = {name.decode("latin-1") for name, _ in set(client_headers.fields) ^ set(headers.fields)}
    flow.metadata[_SENT] = checksum(flow.request)
    flow.metadata[_FIELDS] = _field_checksums(body)
    flow.metadata[_HEADERS] = {name: [client_headers.get_all(name), headers.get_all(name)] for name in changed}


def note_unchanged(flow: http.HTTPFlow) -> None:
    """Note that a request leaves with the body that pxcache got."""
    flow.metadata[_SENT] = None


def is_replay_of_call(flow: http.HTTPFlow) -> bool:
    """Return whether a user replays a call that pxcache has handled. Its own requests are replays without an id."""
    return flow.is_replay == "request" and (bool(flow.metadata.get(HANDLED)) or _SENT in flow.metadata)


def start_over(flow: http.HTTPFlow) -> None:
    """Make a replayed flow a request that pxcache has not seen yet.

    Raises Unreadable, and leaves the flow as it is, if the user's edits cannot be told from pxcache's.
    """
    request = flow.request
    set_body(request, _without_rewriting(flow))
    for name, (clients, sent) in flow.metadata.get(_HEADERS, {}).items():
        if request.headers.get_all(name) == sent:
            request.headers.set_all(name, clients)
    for key in (HANDLED, _SENT, _FIELDS, _HEADERS):
        flow.metadata.pop(key, None)


def note_edits(flow: http.HTTPFlow) -> None:
    """Keep the body with which a replay reaches pxcache, unless the flow's backup has it."""
    flow.metadata.pop(_EDITED, None)
    if flow.request.raw_content != first_request(flow).raw_content:
        flow.metadata[_EDITED] = flow.request.raw_content


def _without_rewriting(flow: http.HTTPFlow) -> bytes:
    """Return the client's body with the user's edits. Raises Unreadable."""
    client = clients_request(flow)
    if _SENT not in flow.metadata:  # only the backup tells: one that is older than the event's id is pxcache's own
        is_rewritten = HANDLED not in _backup_of(flow).metadata
        return (client if is_rewritten else flow.request).raw_content or b""
    if flow.metadata[_SENT] is None:
        return flow.request.raw_content or b""
    if flow.metadata[_SENT] == checksum(flow.request):
        return client.raw_content or b""
    body = _with_edits(_document_of(client), flow.metadata[_FIELDS], _document_of(flow.request))
    return codings.encode(body, codings.encoding_of(flow.request))


def _with_edits(client: Document, sent: dict[str, int], edited: Document) -> bytes:
    """Return the client's body with the fields in which `edited` differs from the sent one. Raises Unreadable."""
    before = _field_checksums(client.value)
    after = _field_checksums(edited.value)
    body = dict(client.value)
    for name in sent | after:
        if after.get(name) == sent.get(name):
            continue
        if before.get(name) != sent.get(name):
            raise Unreadable("an edit changed what pxcache had rewritten; revert the flow before you edit that")
        if name in after:
            body[name] = edited.value[name]
        else:
            del body[name]
    return Document(body, client.has_stand_ins or edited.has_stand_ins).encode(body)


def _document_of(request: http.Request) -> Document:
    document = parse(codings.body_of(request))
    if not isinstance(document.value, dict):
        raise Unreadable("not a JSON object")
    return document


def _field_checksums(body: Json) -> dict[str, int]:
    return {name: crc32(dumps(value)) for name, value in body.items()}


def clients_request(flow: http.HTTPFlow) -> http.Request:
    """Return a copy of the request as pxcache last got it. The flow stays as it is."""
    request = first_request(flow)
    if _EDITED in flow.metadata:
        request = flow.request.copy()
        request.raw_content = flow.metadata[_EDITED]
    return request


def first_request(flow: http.HTTPFlow) -> http.Request:
    """Return a copy of the request as it was before any change, be it pxcache's or a user's."""
    return _backup_of(flow).request


def _backup_of(flow: http.HTTPFlow) -> http.HTTPFlow:
    original: http.HTTPFlow = flow.copy()
    original.revert()
    return original


def checksum(request: http.Request) -> int:
    return crc32(request.raw_content or b"")
