"""What a request's headers tell pxcache, and the one header that pxcache adds."""

import re
from hashlib import sha256

from mitmproxy import http

_BYPASS_HEADER = "x-pxcache"
_BYPASSED = "pxcache_bypassed"  # in a flow's metadata
_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key", "proxy-authorization")
_SUBAGENT_HEADERS = ("x-claude-code-agent-id", "x-openai-subagent", "x-parent-session-id")
_DIGESTS = ("content-md5", "content-digest", "repr-digest", "digest")


def take_bypass_header(flow: http.HTTPFlow) -> None:
    if take_header(flow.request, _BYPASS_HEADER).strip().lower() == "off":
        flow.metadata[_BYPASSED] = True


def take_header(request: http.Request, name: str) -> str:
    """Return a header that is meant for pxcache, and remove it unless a signature lists it and so needs it."""
    value: str = request.headers.get(name, "")
    if name in request.headers and name not in _signed_headers(request):
        del request.headers[name]
    return value


def _signed_headers(request: http.Request) -> list[str]:
    """Return the words of each place where a signature lists the headers that it covers."""
    lists = [request.headers.get(name, "") for name in ("authorization", "signature-input")]
    return re.findall(r"[\w-]+", " ".join([*lists, request.query.get("X-Amz-SignedHeaders", "")]).lower())


def is_bypassed(flow: http.HTTPFlow) -> bool:
    return _BYPASSED in flow.metadata


def is_signed(request: http.Request) -> bool:
    """Whether a signature or a checksum covers the body."""
    sigv4 = request.headers.get("authorization", "").startswith("AWS4-") or "x-amz-signature=" in request.path.lower()
    return sigv4 or has_checksum(request)


def has_checksum(request: http.Request) -> bool:
    return any(name in request.headers for name in _DIGESTS)


def is_grpc(request: http.Request) -> bool:
    return bool(request.headers.get("content-type", "").startswith("application/grpc"))


def credential(request: http.Request) -> str:
    """Return a digest of the request's API key or login. Of a SigV4 signature, only the key id counts."""
    values = [request.headers.get(name, "") for name in _KEY_HEADERS]
    values += [request.query.get("key", "")] if "key=" in request.path else []
    keys = (value.partition("/")[0] if value.startswith("AWS4-") else value for value in values)
    return sha256(ascii(list(keys)).encode()).hexdigest()


def is_auxiliary(request: http.Request) -> bool:
    return bool(request.headers.get("x-claude-code-request-class") == "auxiliary")


def is_subagent(request: http.Request) -> bool:
    """Return whether the client says that no person takes a turn here: a sub-agent's task, or a compaction."""
    is_delegated = request.headers.get("x-claude-code-request-class") in ("subagent", "compaction")
    return is_delegated or any(name in request.headers for name in _SUBAGENT_HEADERS)


def ask_for_beta(request: http.Request, beta: str) -> None:
    asked = request.headers.get("anthropic-beta", "")
    if beta and beta not in asked:
        request.headers["anthropic-beta"] = f"{asked},{beta}" if asked else beta
