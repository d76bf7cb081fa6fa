"""Which requests are for the page, and who may have it."""

import re
from weakref import WeakKeyDictionary

from mitmproxy import connection, ctx, http
from mitmproxy.addons import proxyauth
from mitmproxy.net.http import url

from pxcache_addon.proxy.hosts import is_loopback
from pxcache_addon.proxy.service import Service, is_reverse
from pxcache_addon.proxy.sign_in import is_fit_name, user_in
from pxcache_addon.proxy.tenants import is_forwarded, tenant_of
from pxcache_addon.web.viewer import LOCAL_USER, Viewer

ROOT = "/pxcache"

_UNDER_ROOT = re.compile(rf"{ROOT}(?:[/?]|$)")
_FROM_THE_PAGE = re.compile(rf"https?://[^/]+{_UNDER_ROOT.pattern}")
_HOST_IN_HEAD = re.compile(rb"(?:[^\r\n]+\r\n)+?host:[ \t]*([!-~]+)[ \t]*\r\n", re.IGNORECASE)
_LONGEST_HEAD = 16_384


class Refused(Exception):
    """A request for the page must not be answered. The message is for the visitor."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.headers = status, headers or {}


class AccessGuard:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._first_hosts: WeakKeyDictionary[connection.Client, str] = WeakKeyDictionary()

    def overhear(self, client: connection.Client, first_bytes: bytes) -> None:
        """Note the Host of a connection's first request, which reverse mode overwrites before any hook sees it.

        The first is enough, since a browser keeps each connection to one Host.
        """
        if is_reverse(client) and (found := _HOST_IN_HEAD.match(first_bytes, endpos=_LONGEST_HEAD)):
            self._first_hosts[client] = found[1].decode()

    def is_for_page(self, flow: http.HTTPFlow) -> bool:
        request, client = flow.request, flow.client_conn
        is_under_root = bool(_UNDER_ROOT.match(request.path))
        if is_reverse(client):
            is_icon = request.path == "/favicon.ico" and _FROM_THE_PAGE.match(request.headers.get("referer", ""))
            return is_under_root or bool(is_icon)
        if is_under_root and self._service.config.has_tenants:  # a front end has its own name and port
            return True
        # Under any other name, the path may be a rebound name's way back to this port: it is ours to refuse.
        is_to_our_port = request.port == client.sockname[1]
        return _is_to_our_address(flow) or (is_to_our_port and is_under_root and request.scheme == "http")

    def viewer(self, flow: http.HTTPFlow) -> Viewer:
        """Return who is asking for the page. Raises Refused."""
        config = self._service.config
        if not config.has_tenants:
            if reason := self._why_not_local(flow):
                raise Refused(403, reason)
            return LOCAL_USER
        if tenant := _signed_in(flow):
            return Viewer(tenant, is_administrator=tenant in config.admins)
        if ctx.options.proxyauth:
            challenge = {"www-authenticate": f'Basic realm="{proxyauth.REALM}", charset="UTF-8"'}
            raise Refused(401, "Sign in with your login for the proxy.", challenge)
        raise Refused(403, "The pxcache page answers only through the front end that names your tenant.")

    def admit_scraper(self, flow: http.HTTPFlow) -> None:
        """Raise Refused unless the request may have health and metrics, which need no login."""
        is_named = self._service.config.is_scraper(flow.client_conn.peername[0])
        if is_forwarded(flow) or (not is_named and self._why_not_local(flow)):
            raise Refused(403, "Health and metrics answer only on the proxy's own machine, and to pxcache_scrapers.")

    def _why_not_local(self, flow: http.HTTPFlow) -> str:
        client, request = flow.client_conn, flow.request
        host = self._first_hosts.get(client, "") if is_reverse(client) else request.host_header or ""
        port = client.sockname[1]
        if is_forwarded(flow) or not (is_loopback(client.peername[0]) and _names_this_machine(host, port)):
            return f"The pxcache page answers only on the proxy's own machine, at http://127.0.0.1:{port}{ROOT}"
        if request.method not in ("GET", "HEAD") and request.headers.get("origin") != f"http://{host}":
            return "Only the pxcache page itself can change a setting."
        return ""


def _signed_in(flow: http.HTTPFlow) -> str:
    """Return the tenant who asks, or "".

    A browser that is set to use the proxy is signed in for the requests of every site. So that counts only at the
    proxy's own address, or any site could read the page under its own name.
    """
    if tenant_of(flow) and (is_reverse(flow.client_conn) or _is_to_our_address(flow)):
        return tenant_of(flow)
    user = user_in(flow.request.headers.get("authorization", "")) or ""
    return user if is_fit_name(user) else ""


def _is_to_our_address(flow: http.HTTPFlow) -> bool:
    request, (address, port, *_) = flow.request, flow.client_conn.sockname
    return request.port == port and request.host.lower() in ("localhost", address.removeprefix("::ffff:"))


def _names_this_machine(authority: str, our_port: int) -> bool:
    try:
        name, port = url.parse_authority(authority, check=True)
    except ValueError:
        return False
    return is_loopback(name) and (port or 80) == our_port
