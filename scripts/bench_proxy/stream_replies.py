"""All that the bare mitmdump loads: it passes replies on as they come."""

from mitmproxy import http


def responseheaders(flow: http.HTTPFlow) -> None:
    if flow.response:
        flow.response.stream = True
