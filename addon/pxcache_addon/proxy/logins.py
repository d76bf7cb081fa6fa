"""Tells an API key, whose requests are billed by the token, from a subscription's login."""

from mitmproxy import http

from pxcache_addon.proxy import signals
from pxcache_core.catalog.models import Host

_KEY_HEADERS = ("x-api-key", "x-goog-api-key", "api-key")
# How OAuth tokens begin: Anthropic's, any JSON Web Token, Google's, GitHub's and Copilot's.
_LOGIN_PREFIXES = ("sk-ant-oat", "eyJ", "ya29.", "gho_", "ghu_", "tid=")


def is_login(request: http.Request, host: Host) -> bool:
    """Return whether the request may be on a subscription. A metered login that looks like one counts as one."""
    says_so = "oauth" in request.headers.get("anthropic-beta", "") or "chatgpt-account-id" in request.headers
    return host.subscription or says_so or any(secret.startswith(_LOGIN_PREFIXES) for secret in _secrets(request))


def has_api_key(request: http.Request, host: Host) -> bool:
    """Return whether pxcache may send metered requests of its own with these headers. It signs none of those."""
    return any(_secrets(request)) and not (is_login(request, host) or signals.is_signed(request))


def _secrets(request: http.Request) -> list[str]:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    secrets = [request.headers.get(name, "") for name in _KEY_HEADERS]
    secrets += [token.strip()] if scheme.lower() == "bearer" else []
    return secrets + ([request.query.get("key", "")] if "key=" in request.path else [])
