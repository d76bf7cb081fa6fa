"""The fake provider, as the vendors' SDKs see it."""

import json

import anthropic
import httpx2
import openai
import pytest
from google import genai

from tests.fakes.authority import Authority
from tests.fakes.clients import KEY, Clients
from tests.fakes.content_encoding import ENCODINGS, compress
from tests.fakes.conversation import FORMATS, Conversation, render
from tests.fakes.provider import FakeProvider
from tests.fakes.script import Call, Die, ErrorEvent, Hold, Reply, Status

TALK = Conversation().user("Fix the bug").tool("Read", {"file_path": "a.py"}, "x = 1")
ARGUMENTS = {"command": "make test"}
REPLY = Reply("Testing it", (Call("call_9", "Bash", ARGUMENTS),), "It may work")


@pytest.fixture
def provider(tmp_path):
    with FakeProvider(lambda exchange: REPLY, tls=Authority(tmp_path)) as provider:
        yield provider


@pytest.fixture
def clients(provider):
    with Clients(provider) as clients:
        yield clients


def ask_anthropic(clients, stream):
    body = render(TALK, "anthropic").body
    if stream:
        with clients.anthropic.messages.stream(**body) as events:
            message = events.get_final_message()
    else:
        message = clients.anthropic.messages.create(**body)
    _, text, call = message.content
    return text.text, call.input, message.usage.input_tokens


def ask_chat(clients, stream):
    body = render(TALK, "chat").body
    if stream:
        with clients.openai.chat.completions.stream(**body, stream_options={"include_usage": True}) as events:
            completion = events.get_final_completion()
    else:
        completion = clients.openai.chat.completions.create(**body)
    message = completion.choices[0].message
    return message.content, json.loads(message.tool_calls[0].function.arguments), completion.usage.prompt_tokens


def ask_responses(clients, stream):
    body = render(TALK, "responses").body
    if stream:
        with clients.openai.responses.stream(**body) as events:
            response = events.get_final_response()
    else:
        response = clients.openai.responses.create(**body)
    return response.output_text, json.loads(response.output[-1].arguments), response.usage.input_tokens


def ask_gemini(clients, stream):
    request = {"model": "gemini-3.6-flash", "contents": render(TALK, "gemini").body["contents"]}
    models = clients.gemini.models
    chunks = list(models.generate_content_stream(**request)) if stream else [models.generate_content(**request)]
    text = "".join(part.text for chunk in chunks for part in chunk.parts if part.text and not part.thought)
    return text, chunks[-1].function_calls[0].args, chunks[-1].usage_metadata.prompt_token_count


each_sdk = pytest.mark.parametrize("ask", [ask_anthropic, ask_chat, ask_responses, ask_gemini])
SDK_ERRORS = (anthropic.APIError, openai.APIError, genai.errors.APIError)


@each_sdk
@pytest.mark.parametrize("stream", [False, True])
def test_the_sdks_read_replies(provider, clients, ask, stream):
    assert ask(clients, stream) == (REPLY.text, ARGUMENTS, provider.requests[0].prompt.tokens)


@each_sdk
@pytest.mark.parametrize("fault", [Status(429, "Slow down"), ErrorEvent(message="Slow down")])
def test_the_sdks_read_errors(provider, clients, ask, fault):
    provider.queue(fault)
    with pytest.raises(SDK_ERRORS, match="Slow down"):
        ask(clients, stream=True)


def test_the_sdks_count_tokens(provider, clients):
    messages = [{"role": "user", "content": "Twelve chars"}]
    assert clients.anthropic.messages.count_tokens(model="claude-fable-5", messages=messages).input_tokens == 6
    assert clients.openai.responses.input_tokens.count(model="gpt-5.6-sol", input=messages).input_tokens == 6
    assert clients.gemini.models.count_tokens(model="gemini-3.6-flash", contents="Twelve chars").total_tokens == 6
    assert [exchange.usage for exchange in provider.requests] == [None] * 3


def test_vertex_names_the_model_in_the_path(provider, clients):
    vertex = anthropic.AnthropicVertex(
        region="global", project_id="p", access_token=KEY, base_url=f"{provider.url}/v1", http_client=clients.http
    )
    assert vertex.messages.create(**render(TALK, "anthropic").body).model == "claude-fable-5"
    assert "model" not in provider.requests[0].body


def test_responses_chain_over_a_websocket(provider, clients):
    def finish(socket):
        return next(event for event in socket if event.type in ("response.completed", "error"))

    output = [{"type": "function_call_output", "call_id": "call_9", "output": "passed"}]
    with clients.responses_socket() as socket:
        socket.response.create(model="gpt-5.6-sol", input="Fix the bug")
        socket.response.create(model="gpt-5.6-sol", input=output, previous_response_id=finish(socket).response.id)
        assert finish(socket).response.output_text == REPLY.text
        socket.response.create(model="gpt-5.6-sol", input=output, previous_response_id="resp_unknown")
        assert finish(socket).error.code == "previous_response_not_found"
    assert [block.kind for block in provider.requests[1].blocks] == ["text", "thinking", "text", "call", "result"]


@pytest.mark.parametrize("encoding", [None, *ENCODINGS])
def test_an_event_can_be_decoded_while_the_rest_is_held(provider, clients, encoding):
    provider.encoding, provider.content_type = encoding, False
    provider.queue(hold := Hold())
    request = render(TALK, "anthropic", stream=True)
    headers = {"content-encoding": encoding or "identity"}
    response = clients.stream(request, content=compress(request.raw, encoding), headers=headers)
    lines = response.iter_lines()
    assert next(lines) == "event: message_start"
    hold.release()
    assert "event: message_stop" in lines
    assert "content-type" not in response.headers
    assert provider.requests[0].body == request.body


@pytest.mark.parametrize("wire_format", FORMATS)
@pytest.mark.parametrize("stream", [False, True])
def test_dying_cuts_the_body_short(provider, clients, wire_format, stream):
    provider.queue(Die())
    with pytest.raises(httpx2.RemoteProtocolError):
        clients.post(render(TALK, wire_format, stream=stream))


def test_a_failing_script_fails_the_test():
    with (
        pytest.RaisesGroup(ZeroDivisionError),
        FakeProvider(lambda exchange: 1 / 0) as provider,
        Clients(provider) as clients,
        pytest.raises(httpx2.TransportError),
    ):
        clients.post(render(TALK, "chat"))
