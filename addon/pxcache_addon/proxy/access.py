"""Who is served, and what is decrypted."""

from mitmproxy import connection, ctx, tls
from mitmproxy.proxy import mode_specs

from pxcache_addon.proxy.hosts import is_loopback
from pxcache_addon.proxy.service import Service

# Their clients are programs on this machine or holders of a key, whatever address they show.
_SELF_GUARDED = (mode_specs.LocalMode, mode_specs.WireGuardMode)


def hang_up(client: connection.Client, reason: str) -> None:
    """End a connection as mitmproxy ends an idle one, so that a reply which is cut off gets its event."""
    handler = ctx.master.addons.get("proxyserver").connections.get(client.id)
    io = handler.transports.get(client) if handler else None
    if io and io.handler:
        io.handler.cancel(reason)


class Access:
    name = "pxcache-access"

    def __init__(self, service: Service) -> None:
        self._service = service

    def client_connected(self, client: connection.Client) -> None:
        peer, config = client.peername[0], self._service.config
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
