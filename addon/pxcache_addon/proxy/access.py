"""Who is served, what is decrypted, and which tenant each flow belongs to.

mitmproxy's `proxyauth` runs before any script. It notes the user on the flow, or sets a response that asks for a login.
The hooks here take that response away if the request names its tenant in one of the ways that pxcache adds.
"""

from weakref import WeakKeyDictionary

from mitmproxy import connection, ctx, http, tls
from mitmproxy.addons import proxyauth
from mitmproxy.proxy import mode_specs

from pxcache_addon.proxy import faults
from pxcache_addon.proxy.flows import FORWARDED, TENANT, is_reverse
from pxcache_addon.proxy.hosts import is_loopback
from pxcache_addon.proxy.service import Service

# Their clients are programs on this machine or holders of a key, whatever address they show.
_SELF_GUARDED = (mode_specs.LocalMode, mode_specs.WireGuardMode)
_LOGIN_HEADER = "proxy-authorization"
_SIGNED_IN = "proxyauth"  # the key in a flow's metadata of the user and password that mitmproxy has accepted

_LONGEST_NAME = 200
_UNFIT_NAME = f"A tenant's name must be 1 to {_LONGEST_NAME} printable characters in UTF-8, and be given once."
_NO_TENANT = "This proxy serves only requests for which its front end has named a tenant."


class Access:
    """The hooks that let a client in, and give each of its flows a tenant."""

    name = "pxcache-access"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._tunnels: WeakKeyDictionary[connection.Client, str] = WeakKeyDictionary()

    def running(self) -> None:
        config = self._service.config
        console = self._service.console
        if config.has_tenants and ctx.options.proxyauth == "any":
            console.warn_once("proxyauth=any checks no password, so every client can sign in as any tenant")
        if config.has_tenants and config.context_pack:
            console.warn_once("tenants get no pxcache_context_pack; give each its own in pxcache_tenant_context_packs")

    def client_connected(self, client: connection.Client) -> None:
        peer = client.peername[0]
        config = self._service.config
        is_let_in = config.allow_remote or config.is_front_end(peer) or isinstance(client.proxy_mode, _SELF_GUARDED)
        if not (is_let_in or is_loopback(peer)):
            client.error = "pxcache serves only this machine"
            self._service.console.warn_once(f"refused {peer}; pxcache_allow_remote=true serves other machines")

    def tls_clienthello(self, data: tls.ClientHelloData) -> None:
        target = data.context.server.address
        if target is None:  # the client speaks TLS to the proxy itself
            return
        hosts = filter(None, (data.client_hello.sni, target[0]))
        if not any(self._service.is_llm_host(data.context.client, host, target[1]) for host in hosts):
            data.ignore_connection = True

    def http_connect(self, flow: http.HTTPFlow) -> None:
        self.requestheaders(flow)

    def http_connected(self, flow: http.HTTPFlow) -> None:
        if TENANT in flow.metadata:
            self._tunnels[flow.client_conn] = flow.metadata[TENANT]

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if not self._service.config.has_tenants or flow.is_replay or not flow.live:
            return
        user = _take_login(flow)
        names = self._take_header(flow)
        # A front end cannot see into a tunnel, so a header in there is the client's own.
        known = self._tunnels.get(flow.client_conn, user)
        if known is not None:
            names = [known]
        if len(names) == 1 and is_fit_name(names[0]):
            flow.metadata[TENANT] = names[0]
            if ctx.options.proxyauth and _SIGNED_IN not in flow.metadata:
                flow.response = None
        elif names:
            refuse(flow, refusal(400, _UNFIT_NAME))
        else:
            refuse(flow, flow.response or refusal(403, _NO_TENANT))

    def _take_header(self, flow: http.HTTPFlow) -> list[str]:
        """Remove the tenant header, and return its values if a front end sent it."""
        config = self._service.config
        headers = flow.request.headers
        if not config.tenant_header or config.tenant_header not in headers:
            return []
        values = headers.get_all(config.tenant_header)
        del headers[config.tenant_header]
        flow.metadata[FORWARDED] = True
        if not config.is_front_end(flow.client_conn.peername[0]):
            return []
        return [value.strip() for value in values]


def is_fit_name(name: str) -> bool:
    return 0 < len(name) <= _LONGEST_NAME and name.isprintable()


def user_in(login: str) -> str | None:
    """Return the user of a Basic login if `proxyauth` accepts it. While its directory fails, it accepts none."""
    with faults.swallowed(Exception):
        _, user, password = proxyauth.parse_http_basic_auth(login)
        accepts = ctx.master.addons.get("proxyauth").validator
        if accepts and accepts(user, password):
            return user
    return None


def _take_login(flow: http.HTTPFlow) -> str | None:
    """Remove the login for this proxy, and return the user who has signed in.

    In reverse mode mitmproxy looks for it in `Authorization`, which most providers need. So it may be in
    `Proxy-Authorization` there too, and `Authorization` is then the provider's whatever it holds.
    """
    login = flow.request.headers.pop(_LOGIN_HEADER, "")
    accepted = flow.metadata.get(_SIGNED_IN)
    user = None
    if login and is_reverse(flow.client_conn):
        user = user_in(login)
    if user is None:
        return accepted[0] if accepted else None
    if accepted:
        flow.request.headers["authorization"] = proxyauth.mkauth(accepted[0], accepted[1], "Basic").strip()
    return user


def refusal(status: int, message: str) -> http.Response:
    return http.Response.make(status, f"{message}\n", {"content-type": "text/plain; charset=utf-8"})


def refuse(flow: http.HTTPFlow, response: http.Response) -> None:
    """Answer a request of which only the headers are in. mitmproxy can only hang up on one whose body it streams."""
    flow.response = response
    if flow.request.stream and flow.killable:
        flow.kill()


def hang_up(client: connection.Client, reason: str) -> None:
    """End a connection as mitmproxy ends an idle one, so that a reply which is cut off gets its event."""
    handler = ctx.master.addons.get("proxyserver").connections.get(client.id)
    if handler is None:
        return
    io = handler.transports.get(client)
    if io and io.handler:
        io.handler.cancel(reason)
