"""boto3 and Anthropic's Bedrock client, through a real proxy to a provider that checks their signatures."""

import json
import os
from contextlib import closing
from hashlib import sha256

import anthropic
import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from pxcache_core.formats.fields import without
from tests.fakes import aws
from tests.fakes.conversation import render
from tests.fakes.proxy import Proxy, ProxyExited
from tests.fakes.renewing import cheap_to_renew, talks
from tests.fakes.rereading import extends, is_pointer, reread, text_of
from tests.fakes.script import Reply, Status
from tests.fakes.work import log, run

MODEL = "us.anthropic.claude-fable-5-v1:0"
NO_CACHE = "You invoked an unsupported model or your request did not allow prompt caching."
SECRETS = {f"AKID{name.upper()}": f"made-up/{name}" for name in ("own", "next", "other", "half")}


def save_credentials(folder, key_id):
    lines = f"aws_access_key_id = {key_id}", f"aws_secret_access_key = {SECRETS[key_id]}"
    (folder / "credentials").write_text("\n".join(["[default]", *lines]))


@pytest.fixture(scope="module", autouse=True)
def aws_folder(tmp_path_factory):
    """Sets the variables of both the clients and the proxies."""
    folder = tmp_path_factory.mktemp("aws")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("AWS_") or name.lower() == "no_proxy"]:
            patch.delenv(name)
        for name, value in aws.offline_environment(folder).items():
            patch.setenv(name, value)
        yield folder


@pytest.fixture(scope="module")
def module_proxy(tmp_path_factory, mitmproxy_ca, authority, aws_folder):
    with Proxy(tmp_path_factory.mktemp("proxy"), ca_folder=mitmproxy_ca, trust=[authority.ca_file], control=True) as it:
        yield it


@pytest.fixture
def proxy(module_proxy, aws_folder, tmp_path):
    save_credentials(aws_folder, "AKIDOWN")
    module_proxy.set(pxcache_dir=tmp_path / "state", pxcache_hosts=["localhost"], pxcache_aws_resign=True)
    yield module_proxy
    module_proxy.do("reset")
    assert not any(word in module_proxy.console for word in ("Traceback", *SECRETS.values()))


@pytest.fixture
def provider(authority):
    with aws.Bedrock(SECRETS, tls=authority) as provider:
        yield provider


@pytest.fixture
def boto(proxy, provider, cleanup):
    """`boto()` is a client that signs with the user's key, and `boto(None)` one that looks for a bearer key."""

    def client_with(key_id="AKIDOWN", secret=None):
        keys = key_id and (key_id, secret or SECRETS[key_id], "made-up-session-token")
        config = Config(proxies={"https": proxy.url}, retries={"total_max_attempts": 1})
        session = boto3.Session(*keys or (), region_name="us-east-1")
        client = session.client("bedrock-runtime", endpoint_url=provider.url, verify=str(proxy.ca_file), config=config)
        return cleanup.enter_context(closing(client))

    return client_with


@pytest.fixture
def converse(boto):
    """`converse(talk)` asks through boto3, and returns the usage that boto3 read."""

    def ask(talk, key_id="AKIDOWN", secret=None, *, stream=False, headers=None):
        client = boto(key_id, secret)
        client.meta.events.register("before-call", lambda params, **_: params["headers"].update(headers or {}))
        arguments = render(talk, "converse").body | {"modelId": MODEL}
        if stream:
            return [*client.converse_stream(**arguments)["stream"]][-1]["metadata"]["usage"]
        return client.converse(**arguments)["usage"]

    return ask


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("key_id", ["AKIDOWN", None], ids=["signed", "bearer"])
def test_boto3_s_requests_are_rewritten_and_accepted(proxy, provider, converse, monkeypatch, key_id, stream):
    if key_id is None:
        proxy.set(pxcache_aws_resign=False)
        monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", aws.BEARER_KEY)
    converse(reread(), key_id, stream=stream)
    usage = converse(run(reread(), "make", log(1)), key_id, stream=stream)
    first, second = provider.requests
    assert second.headers["authorization"].startswith("AWS4" if key_id else "Bearer")
    assert is_pointer(first.results[-1])
    assert extends(second, first)
    assert usage["cacheReadInputTokens"] == first.usage.total
    event = proxy.events(2)[-1]
    assert (event["format"], event["miss"], event["warnings"]) == ("converse", None, [])
    assert (event["usage"]["input"], event["usage"]["read"]) == (second.usage.total, first.usage.total)


def test_a_saved_flow_that_is_replayed_is_rewritten_and_signed_again(proxy, provider, converse, tmp_path):
    proxy.set(save_stream_file=tmp_path / "flows")
    converse(reread())
    proxy.events(1)
    proxy.set(save_stream_file=None)
    proxy.set(client_replay=[tmp_path / "flows"])
    first, again = proxy.events(2)
    proxy.set(client_replay=[])
    assert (again["status"], again["client"], again["warnings"]) == (200, first["client"], [])
    assert provider.requests[1].raw == provider.requests[0].raw


@pytest.mark.parametrize("stream", [False, True])
def test_the_anthropic_sdk_s_requests_are_signed_again(proxy, provider, clients, stream):
    keys = {"aws_access_key": "AKIDOWN", "aws_secret_key": SECRETS["AKIDOWN"], "aws_region": "us-east-1"}
    sdk = anthropic.AnthropicBedrock(**keys, base_url=provider.url, http_client=clients.http, max_retries=0)
    provider.queue(Reply("Done."))
    reply = sdk.messages.create(**render(reread(), "anthropic", model=MODEL, stream=stream).body)
    deltas = (event.delta for event in reply if event.type == "content_block_delta") if stream else reply.content
    assert "".join(part.text for part in deltas) == "Done."
    assert is_pointer(provider.requests[0].results[-1])
    assert proxy.events(1)[0]["usage"]["input"] == provider.requests[0].usage.total


@pytest.mark.parametrize("api", ["converse", "invokeModel"])
def test_a_count_is_of_the_request_as_it_would_go(proxy, provider, boto, api):
    client = boto()
    if api == "converse":
        held = without(render(reread(), "converse").body, "inferenceConfig")
    else:
        body = without(render(reread(), "anthropic").body, "model", "stream")
        held = {"body": json.dumps(body | {"anthropic_version": "bedrock-2023-05-31"})}
    counted = client.count_tokens(modelId=MODEL, input={api: held})["inputTokens"]
    (client.converse if api == "converse" else client.invoke_model)(modelId=MODEL, **held)
    assert is_pointer(provider.requests[0].results[-1])
    assert counted == provider.requests[1].usage.total
    assert sorted(event["kind"] for event in proxy.events(2)) == ["count", "turn"]


def post_signed(clients, request, signed_body, host_header="host"):
    """Send a request that signs its length, its hash and its agent too, as other SDKs do."""
    headers = {
        "content-length": str(len(request.raw)),
        host_header: clients.url.removeprefix("https://"),
        "user-agent": "an  SDK",
        "x-amz-content-sha256": sha256(signed_body).hexdigest(),
        "x-amz-date": "20260101T000000Z",
    }
    scope, names = "20260101/eu-west-1/bedrock/aws4_request", ";".join(sorted(headers))
    signature = aws.signature(SECRETS["AKIDOWN"], scope, names, request.path, headers, signed_body)
    authorization = f"AWS4-HMAC-SHA256 Credential=AKIDOWN/{scope},SignedHeaders={names},Signature={signature}"
    del headers[host_header]
    return clients.post(request, headers=headers | {"authorization": authorization})


@pytest.mark.parametrize("host_header", ["host", ":authority"])
def test_signed_headers_that_describe_the_body_follow_it(provider, clients, host_header):
    request = render(reread(), "converse")
    assert post_signed(clients, request, request.raw, host_header).status_code == 200
    assert is_pointer(provider.requests[0].results[-1])


def test_a_body_that_the_signature_does_not_cover_gets_none_from_pxcache(provider, clients):
    request = render(reread(), "converse")
    assert post_signed(clients, request, b"{}").status_code == 403
    assert provider.requests[0].raw == request.raw


def test_signed_tags_are_read_and_leave_the_request_and_its_signature(proxy, provider, converse):
    converse(reread(), headers={"x-pxcache-tags": "feature=search"})
    assert "x-pxcache" not in str(provider.requests[0].headers).lower()
    assert proxy.events(1)[0]["tags"] == {"feature": "search"}


def test_in_reverse_mode_a_request_is_signed_for_the_provider_s_name(provider, start_proxy, aws_folder):
    save_credentials(aws_folder, "AKIDOWN")
    reverse = start_proxy(mode=f"reverse:{provider.url}", pxcache_aws_resign=True)
    for url in (reverse.url, f"http://localhost:{reverse.port}"):
        session, direct = boto3.Session(region_name="us-east-1"), Config(proxies={})
        with closing(session.client("bedrock-runtime", endpoint_url=url, config=direct)) as client:
            client.converse(modelId=MODEL, **render(reread(), "converse").body)
    assert [is_pointer(seen.results[-1]) for seen in provider.requests] == [True, True]


def test_without_the_option_a_signed_request_is_only_watched(proxy, provider, converse):
    proxy.set(pxcache_aws_resign=False)
    converse(reread(), stream=True)
    [event], [seen] = proxy.events(1), provider.requests
    assert (seen.results[-1], event["usage"]["input"], event["warnings"]) == (text_of("a.py"), seen.usage.total, [])


def test_another_key_s_request_goes_as_it_came_and_says_why(proxy, provider, converse):
    converse(reread(), "AKIDOTHER")
    assert provider.requests[0].results[-1] == text_of("a.py")
    assert "access key is not the one that pxcache finds" in proxy.events(1)[0]["warnings"][0]


def test_the_right_key_id_with_a_wrong_secret_gets_no_valid_signature(proxy, converse):
    with pytest.raises(ClientError, match="signature does not match"):
        converse(reread(), secret="mistyped")
    assert "not the one that your AWS secret key gives" in proxy.events(1)[0]["warnings"][0]


def test_unreadable_credentials_are_named_and_the_request_goes_as_it_came(proxy, provider, converse, aws_folder):
    (aws_folder / "credentials").write_text("[default]\naws_access_key_id = AKIDHALF\n")
    converse(reread(), "AKIDHALF")
    assert provider.requests[0].results[-1] == text_of("a.py")
    assert "could not load your AWS credentials (PartialCredentialsError)" in proxy.events(1)[0]["warnings"][0]


def test_a_conversation_goes_on_when_the_credentials_are_replaced(provider, converse, aws_folder):
    converse(reread())
    save_credentials(aws_folder, "AKIDNEXT")
    converse(run(reread(), "make", log(1)), "AKIDNEXT")
    assert extends(provider.requests[1], provider.requests[0])
    assert is_pointer(provider.requests[1].results[-2])


@pytest.mark.parametrize("refusal", [Status(400), Status(403, {"message": NO_CACHE})])
def test_a_refused_request_is_signed_for_its_second_try_too(provider, converse, refusal):
    provider.queue(refusal)
    converse(reread(), stream=True)
    assert [(seen.status < 400, is_pointer(seen.results[-1])) for seen in provider.requests] == [
        (False, True),
        (True, False),
    ]
    assert b"cachePoint" not in provider.requests[-1].raw


def test_any_other_denial_reaches_the_client_at_once(provider, converse):
    provider.queue(Status(403, {"message": "You have no access to this model."}))
    with pytest.raises(ClientError, match="no access to this model"):
        converse(reread())
    assert len(provider.requests) == 1


def test_only_a_bearer_key_s_cache_is_renewed(proxy, provider, converse, monkeypatch, tmp_path):
    proxy.set(pxcache_dir=cheap_to_renew(tmp_path / "short"), pxcache_keep_alive=1, pxcache_probe=True)
    for talk in talks("signed"):
        converse(talk)
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", aws.BEARER_KEY)
    for talk in talks("bearer"):
        converse(talk, None)
    proxy.events(5)  # the signed conversation's renewal would have been due first
    assert [seen.headers["authorization"][:4] for seen in provider.requests] == ["AWS4"] * 2 + ["Bear"] * 3
    assert provider.requests[-1].usage.read == provider.requests[-2].usage.total


def test_the_option_and_remote_clients_exclude_each_other(proxy, start_proxy):
    with pytest.raises(ValueError, match="cannot be on with pxcache_allow_remote"):
        proxy.set(pxcache_allow_remote=True)
    with pytest.raises(ProxyExited, match=r"(?s)exited with 1.*cannot be on with pxcache_allow_remote"):
        start_proxy(pxcache_aws_resign=True, pxcache_allow_remote=True)
