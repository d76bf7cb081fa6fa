"""The hooks that give each flow its tenant.

mitmproxy's `proxyauth` runs before any script. It notes the user on the flow, or sets a response that asks for a login.
These hooks then take that response away if the request names its tenant in one of the ways that pxcache adds.
"""

from weakref import WeakKeyDictionary

from mitmproxy import connection, ctx, http
from mitmproxy.addons import proxyauth

from pxcache_addon.proxy import faults
from pxcache_addon.proxy.service import Service, is_reverse
from pxcache_addon.proxy.tenants import FORWARDED, TENANT, refusal, refuse, tenant_of

_LOGIN_HEADER = "proxy-authorization"
_SIGNED_IN = "proxyauth"  # the key in a flow's metadata of the user and password that mitmproxy has accepted

_LONGEST_NAME = 200
_UNFIT_NAME = f"A tenant's name must be 1 to {_LONGEST_NAME} printable characters in UTF-8, and be given once."
_NO_TENANT = "This proxy serves only requests for which its front end has named a tenant."


class SignIn:
    name = "pxcache-sign-in"

    def __init__(self, service: Service) -> None:
        self._service = service
        self._tunnels: WeakKeyDictionary[connection.Client, str] = WeakKeyDictionary()

    def running(self) -> None:
        config, console = self._service.config, self._service.console
        if config.has_tenants and ctx.options.proxyauth == "any":
            console.warn_once("proxyauth=any checks no password, so every client can sign in as any tenant")
        if config.has_tenants and config.context_pack:
            console.warn_once("tenants get no pxcache_context_pack; give each its own in pxcache_tenant_context_packs")

    def http_connect(self, flow: http.HTTPFlow) -> None:
        self.requestheaders(flow)

    def http_connected(self, flow: http.HTTPFlow) -> None:
        if TENANT in flow.metadata:
            self._tunnels[flow.client_conn] = flow.metadata[TENANT]

    def requestheaders(self, flow: http.HTTPFlow) -> None:
        if not self._service.config.has_tenants or flow.is_replay or not flow.live:
            return
        user, named = _take_login(flow), self._take_header(flow)
        # A front end cannot see into a tunnel, so a header in there is the client's own.
        known = self._tunnels.get(flow.client_conn, user)
        names = named if known is None else [known]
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
        config, headers = self._service.config, flow.request.headers
        if not config.tenant_header or config.tenant_header not in headers:
            return []
        values = headers.get_all(config.tenant_header)
        del headers[config.tenant_header]
        flow.metadata[FORWARDED] = True
        return [value.strip() for value in values] if config.is_front_end(flow.client_conn.peername[0]) else []


def is_fit_name(name: str) -> bool:
    return 0 < len(name) <= _LONGEST_NAME and name.isprintable()


def user_of(flow: http.HTTPFlow) -> str:
    """Return who signed in for a flow, also where `pxcache_tenants` is off."""
    accepted = flow.metadata.get(_SIGNED_IN)
    return tenant_of(flow) or (accepted[0] if accepted else "")


def user_in(login: str) -> str | None:
    """Return the user of a Basic login if `proxyauth` accepts it. While its directory fails, it accepts none."""
    with faults.swallowed(Exception):
        _, user, password = proxyauth.parse_http_basic_auth(login)
        if (accepts := ctx.master.addons.get("proxyauth").validator) and accepts(user, password):
            return user
    return None


def _take_login(flow: http.HTTPFlow) -> str | None:
    """Remove the login for this proxy, and return the user who has signed in.

    In reverse mode mitmproxy looks for it in `Authorization`, which most providers need. So it may be in
    `Proxy-Authorization` there too, and `Authorization` is then the provider's whatever it holds.
    """
    login, accepted = flow.request.headers.pop(_LOGIN_HEADER, ""), flow.metadata.get(_SIGNED_IN)
    user = user_in(login) if login and is_reverse(flow.client_conn) else None
    if user is None:
        return accepted[0] if accepted else None
    if accepted:
        flow.request.headers["authorization"] = proxyauth.mkauth(accepted[0], accepted[1], "Basic").strip()
    return user
