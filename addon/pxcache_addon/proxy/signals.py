"""What a request's headers tell pxcache, and the one header that pxcache adds."""

from mitmproxy import http

_BYPASS_HEADER = "x-pxcache"
_BYPASSED = "pxcache_bypassed"  # in a flow's metadata
_DIGESTS = ("content-md5", "content-digest", "repr-digest", "digest")


def take_bypass_header(flow: http.HTTPFlow) -> None:
    headers = flow.request.headers
    if headers.get(_BYPASS_HEADER, "").strip().lower() == "off":
        flow.metadata[_BYPASSED] = True
    if _BYPASS_HEADER not in headers.get("authorization", ""):  # a signature that lists it needs it
        headers.pop(_BYPASS_HEADER, None)


def is_bypassed(flow: http.HTTPFlow) -> bool:
    return _BYPASSED in flow.metadata


def is_signed(request: http.Request) -> bool:
    """Whether a signature or a checksum covers the body."""
    sigv4 = request.headers.get("authorization", "").startswith("AWS4-") or "x-amz-signature=" in request.path.lower()
    return sigv4 or any(name in request.headers for name in _DIGESTS)


def is_auxiliary(request: http.Request) -> bool:
    return bool(request.headers.get("x-claude-code-request-class") == "auxiliary")


def ask_for_beta(request: http.Request, beta: str) -> None:
    asked = request.headers.get("anthropic-beta", "")
    if beta and beta not in asked:
        request.headers["anthropic-beta"] = f"{asked},{beta}" if asked else beta
