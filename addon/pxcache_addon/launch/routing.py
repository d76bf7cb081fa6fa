"""The variables that send a program's traffic to the proxy, and the proxy that the user had before."""

import http.client
import json
import socket
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote, urlsplit

from pxcache_addon.proxy.hosts import HostPattern, is_loopback
from pxcache_core.prompt.bad_input import BadInput

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 8080
UPSTREAM = "PXCACHE_UPSTREAM"  # keeps the user's own proxy where HTTPS_PROXY now names pxcache
NO_UPSTREAM = "none"

_PROXY_VARIABLES = (UPSTREAM, "https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")
_STATUS_WAIT_S = 3
# These make a client use the proxy variables. Cline would send through a daemon, which keeps those of an earlier run.
_SWITCHES = {"NODE_USE_ENV_PROXY": "1", "CLINE_SESSION_BACKEND_MODE": "local"}


@dataclass(frozen=True)
class Upstream:
    """A proxy named by an environment variable."""

    variable: str
    scheme: str
    host: str
    port: int
    credentials: str = field(repr=False)

    @classmethod
    def named_in(cls, environ: Mapping[str, str], variables: Sequence[str]) -> "Upstream | None":
        """Parse the first of `variables` that is set. Raises BadInput, without quoting the value."""
        variable = next((name for name in variables if environ.get(name, "").strip()), None)
        if variable is None or (value := environ[variable].strip()) == NO_UPSTREAM:
            return None
        try:
            url = urlsplit(value if "://" in value else f"http://{value}")
            host, port = url.hostname, url.port or (443 if url.scheme == "https" else 80)
        except ValueError:
            host = None
        if not host or "@" in url.path + url.query + url.fragment:
            raise BadInput(f"{variable} is not a URL such as http://user:password@host:3128, with special characters "
                             "in the password percent-encoded")  # fmt: skip
        credentials = f"{unquote(url.username)}:{unquote(url.password or '')}" if url.username else ""
        return cls(variable, url.scheme, host, port, credentials)

    @property
    def url(self) -> str:
        """Return the URL without credentials."""
        return f"{self.scheme}://{f'[{self.host}]' if ':' in self.host else self.host}:{self.port}"

    @property
    def settings(self) -> list[str]:
        return [f"mode=upstream:{self.url}", *([f"upstream_auth={self.credentials}"] if self.credentials else [])]


def upstream_of(environ: Mapping[str, str], own_port: int) -> Upstream | None:
    """Return the proxy to chain to, unless it is a pxcache, which would rewrite twice. Raises BadInput."""
    found = Upstream.named_in(environ, _PROXY_VARIABLES)
    if found and found.scheme not in ("http", "https"):
        raise BadInput(
            f"{found.variable} names a {found.scheme} proxy, and pxcache can chain only to an HTTP or HTTPS one. "
            f"Name one in {UPSTREAM}, or set {UPSTREAM}={NO_UPSTREAM} to connect directly."
        )
    is_pxcache = found and is_loopback(found.host) and (found.port == own_port or status_at(found.port))
    return None if is_pxcache else found


def status_at(port: int) -> dict[str, Any] | None:
    """Return the status of the pxcache on that port, or None."""
    try:
        with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=_STATUS_WAIT_S)) as connection:
            connection.request("GET", "/pxcache/status")
            status = json.loads(connection.getresponse().read(1 << 20))
    except (OSError, ValueError, http.client.HTTPException):
        return None
    return status if isinstance(status, dict) and "mitmproxy_version" in status else None


def is_listened_on(port: int, host: str = LOOPBACK) -> bool:
    try:
        socket.create_connection((host, port), _STATUS_WAIT_S).close()
    except OSError:
        return False
    return True


def proxy_url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}"


def proxy_variables(port: int, own_hosts: Sequence[str], environ: Mapping[str, str]) -> dict[str, str]:
    """Return the proxy variables. Plain HTTP and loopback go direct unless `own_hosts` needs them."""
    variables = {"HTTPS_PROXY": proxy_url(port)} | ({"HTTP_PROXY": proxy_url(port)} if own_hosts else {})
    has_local_host = any(is_loopback(HostPattern.parse(host).name) for host in own_hosts)
    exempt = [name for name in exemptions(environ) if not (has_local_host and name in _THIS_MACHINE)]
    exempt += () if has_local_host else _THIS_MACHINE
    variables["NO_PROXY"] = "*" if "*" in exempt else ",".join(dict.fromkeys(exempt))  # * counts only on its own
    return variables | {name.lower(): value for name, value in variables.items()} | _SWITCHES


def exemptions(environ: Mapping[str, str]) -> list[str]:
    return f"{environ.get('NO_PROXY', '')},{environ.get('no_proxy', '')}".replace(",", " ").split()
