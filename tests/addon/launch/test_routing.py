import pytest

from pxcache_addon.launch.routing import proxy_variables, upstream_of


@pytest.mark.parametrize(
    ("environ", "settings"),
    [
        ({}, None),
        ({"HTTPS_PROXY": " "}, None),
        ({"HTTPS_PROXY": "gate.example:3128"}, ["mode=upstream:http://gate.example:3128"]),
        ({"ALL_PROXY": "https://gate.example/"}, ["mode=upstream:https://gate.example:443"]),
        ({"https_proxy": "http://[2001:db8::1]:1", "HTTPS_PROXY": "b"}, ["mode=upstream:http://[2001:db8::1]:1"]),
        (
            {"HTTPS_PROXY": "http://corp%5Cann:p%40ss:w@gate.example"},
            ["mode=upstream:http://gate.example:80", "upstream_auth=corp\\ann:p@ss:w"],
        ),
        ({"HTTPS_PROXY": "http://localhost:8080"}, None),
        ({"HTTPS_PROXY": "socks5://gate.example", "PXCACHE_UPSTREAM": "none"}, None),
        ({"HTTPS_PROXY": "a.example", "PXCACHE_UPSTREAM": "b.example:2"}, ["mode=upstream:http://b.example:2"]),
    ],
)
def test_the_users_proxy_is_found(environ, settings):
    upstream = upstream_of(environ, own_port=8080)
    assert (upstream and [f"{name}={value}" for name, value in upstream.settings.items()]) == settings


@pytest.mark.parametrize(
    "url",
    ["socks5://ann:secret@gate.example", "http://ann:secret/x@gate.example", "http://ann:1#secret@gate", "http://"],
)
def test_a_proxy_that_cannot_be_used_is_refused_without_quoting_it(url):
    with pytest.raises(ValueError, match=r"^HTTPS_PROXY ") as raised:
        upstream_of({"HTTPS_PROXY": url}, own_port=0)
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("own_hosts", "environ", "exempt", "plain_http"),
    [
        ([], {}, "localhost,127.0.0.1,::1", False),
        ([], {"NO_PROXY": ".corp, localhost", "no_proxy": "wiki"}, ".corp,localhost,wiki,127.0.0.1,::1", False),
        ([], {"no_proxy": "*"}, "*", False),
        (["llm.corp"], {}, "localhost,127.0.0.1,::1", True),
        (["localhost:11434"], {"NO_PROXY": ".corp,localhost"}, ".corp", True),
    ],
)
def test_only_what_may_be_an_llm_call_is_sent_to_the_proxy(own_hosts, environ, exempt, plain_http):
    variables = proxy_variables(9000, own_hosts, environ)
    assert variables["HTTPS_PROXY"] == variables["https_proxy"] == "http://127.0.0.1:9000"
    assert variables["NO_PROXY"] == variables["no_proxy"] == exempt
    assert ("HTTP_PROXY" in variables) == ("http_proxy" in variables) == plain_http
