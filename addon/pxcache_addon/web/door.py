"""Which requests are for the page, and who may have it."""

import re
from weakref import WeakKeyDictionary

from mitmproxy import connection, http
from mitmproxy.net.http import url

from pxcache_addon.proxy.hosts import is_loopback
from pxcache_addon.proxy.service import is_reverse

ROOT = "/pxcache"

_UNDER_ROOT = re.compile(rf"{ROOT}(?:[/?]|$)")
_FROM_THE_PAGE = re.compile(rf"https?://[^/]+{_UNDER_ROOT.pattern}")
_HOST_IN_HEAD = re.compile(rb"(?:[^\r\n]+\r\n)+?host:[ \t]*([!-~]+)[ \t]*\r\n", re.IGNORECASE)
_LONGEST_HEAD = 16_384


class Door:
    def __init__(self) -> None:
        self._first_hosts: WeakKeyDictionary[connection.Client, str] = WeakKeyDictionary()

    def overhear(self, client: connection.Client, first_bytes: bytes) -> None:
        """Reverse mode overwrites Host before any hook sees it. A browser keeps each connection to one Host."""
        if is_reverse(client) and (found := _HOST_IN_HEAD.match(first_bytes, endpos=_LONGEST_HEAD)):
            self._first_hosts[client] = found[1].decode()

    def is_for_page(self, flow: http.HTTPFlow) -> bool:
        request, client = flow.request, flow.client_conn
        is_under_root = bool(_UNDER_ROOT.match(request.path))
        if is_reverse(client):
            is_icon = request.path == "/favicon.ico" and _FROM_THE_PAGE.match(request.headers.get("referer", ""))
            return is_under_root or bool(is_icon)
        address, port = client.sockname[:2]
        is_to_us = request.host.lower() == "localhost" or request.host == address.removeprefix("::ffff:")
        # Under any other name, the path may be a rebound name's way back to this port: it is ours to refuse.
        return request.port == port and (is_to_us or (is_under_root and request.scheme == "http"))

    def refusal(self, flow: http.HTTPFlow) -> str:
        """Why the request must not be answered; empty if it may be."""
        client, request = flow.client_conn, flow.request
        host = self._first_hosts.get(client, "") if is_reverse(client) else request.host_header or ""
        port = client.sockname[1]
        if not (is_loopback(client.peername[0]) and _names_this_machine(host, port)):
            return f"The pxcache page answers only on the proxy's own machine, at http://127.0.0.1:{port}{ROOT}"
        if request.method not in ("GET", "HEAD") and request.headers.get("origin") != f"http://{host}":
            return "Only the pxcache page itself can change a setting."
        return ""


def _names_this_machine(authority: str, our_port: int) -> bool:
    try:
        name, port = url.parse_authority(authority, check=True)
    except ValueError:
        return False
    return is_loopback(name) and (port or 80) == our_port
