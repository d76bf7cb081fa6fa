"""Users of a proxy with tenants."""

import base64
import hashlib
import ssl

import httpx2

from tests.fakes.script import PATIENCE


def password(name):
    return f"{name}-password"


def basic(name, secret=None):
    return "Basic " + base64.b64encode(f"{name}:{secret or password(name)}".encode()).decode()


def htpasswd(folder, names):
    """Returns the value for `proxyauth`."""
    digests = {name: base64.b64encode(hashlib.sha1(password(name).encode()).digest()).decode() for name in names}
    (file := folder / "htpasswd").write_text("".join(f"{name}:{{SHA}}{digest}\n" for name, digest in digests.items()))
    return f"@{file}"


def through(proxy, proxy_headers=None, *, trust=None):
    """An HTTP client that is set to use the proxy. `proxy_headers` go with each CONNECT and each plain request."""
    context = ssl.create_default_context(cafile=trust) if trust else proxy.ssl_context
    via = httpx2.Proxy(proxy.url, headers=proxy_headers)
    return httpx2.Client(proxy=via, verify=context, trust_env=False, timeout=PATIENCE)


def signed_in(proxy, name, **how):
    return through(proxy, {"proxy-authorization": basic(name)}, **how)


def direct(proxy, source="127.0.0.1"):
    """An HTTP client that calls the proxy's port itself, from one of the loopback addresses."""
    transport = httpx2.HTTPTransport(local_address=source, verify=False)
    return httpx2.Client(base_url=proxy.url, transport=transport, trust_env=False, timeout=PATIENCE)


def post(client, request, headers=None, *, to=""):
    return client.post(to + request.path, content=request.raw, headers=headers)
