"""What a flow says of its sender once `sign_in.py` has seen it, and how an unwelcome one is answered."""

from mitmproxy import http

# Keys in a flow's metadata.
TENANT = "pxcache_tenant"
FORWARDED = "pxcache_forwarded"  # the request had the tenant header

_FORWARDING_HEADERS = ("forwarded", "x-forwarded-for", "x-real-ip")


def tenant_of(flow: http.HTTPFlow) -> str:
    """Return the flow's tenant, which is empty on a proxy without tenants."""
    return str(flow.metadata.get(TENANT, ""))


def is_forwarded(flow: http.HTTPFlow) -> bool:
    """Return whether a front end sent the request for somebody else, so that its address says nothing."""
    return FORWARDED in flow.metadata or any(name in flow.request.headers for name in _FORWARDING_HEADERS)


def refusal(status: int, message: str) -> http.Response:
    return http.Response.make(status, f"{message}\n", {"content-type": "text/plain; charset=utf-8"})


def refuse(flow: http.HTTPFlow, response: http.Response) -> None:
    """Answer a request of which only the headers are in. mitmproxy can only hang up on one whose body it streams."""
    flow.response = response
    if flow.request.stream and flow.killable:
        flow.kill()
