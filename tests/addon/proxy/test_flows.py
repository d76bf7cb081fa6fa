import pytest
from mitmproxy import http

from pxcache_addon.proxy.flows import RequestHeaders
from pxcache_core.catalog.models import ModelTable

MODELS = ModelTable()


@pytest.mark.parametrize(
    ("address", "headers", "kind"),
    [
        ("api.anthropic.com/", {"x-api-key": "sk-ant-api03-made-up"}, "key"),
        ("api.openai.com/", {"authorization": "Bearer sk-made-up"}, "key"),
        ("generativelanguage.googleapis.com/?key=made-up", {}, "key"),
        ("api.anthropic.com/", {"authorization": "Bearer sk-ant-oat01-made-up"}, "login"),
        ("api.anthropic.com/", {"x-api-key": "sk-ant-oat01-made-up"}, "login"),
        ("gateway.example/", {"x-api-key": "made-up", "authorization": "bearer sk-ant-oat01-made-up"}, "login"),
        ("gateway.example/", {"authorization": "Bearer made-up", "anthropic-beta": "oauth-2025-04-20"}, "login"),
        ("gateway.example/", {"authorization": "Bearer eyJmade.up.token"}, "login"),
        ("chatgpt.com/", {"authorization": "Bearer made-up"}, "login"),
        ("cloudcode-pa.googleapis.com/", {"authorization": "Bearer made-up"}, "login"),
        ("api.business.githubcopilot.com/", {"authorization": "Bearer made-up"}, "login"),
        ("gateway.example/", {}, "neither"),
    ],
)
def test_a_key_is_told_from_a_login(address, headers, kind):
    request = http.Request.make("POST", f"https://{address}", headers=headers)
    host = MODELS.find(request.host, "").host
    head = RequestHeaders(request)
    assert (head.has_api_key(host), head.is_login(host)) == (kind == "key", kind == "login")


def test_headers_are_read_as_mitmproxy_reads_them():
    fields = [(b"Host", b"[::1]:8443"), (b"X-Api-Key", b"one"), (b"x-api-key", b"tw\xf6")]
    request = http.Request.make("POST", "https://192.0.2.7/")
    request.headers = http.Headers(fields)
    head = RequestHeaders(request)
    assert head["x-api-key"] == request.headers["x-api-key"]
    assert head.named_host() == request.pretty_host
    assert head["absent"] == ""
