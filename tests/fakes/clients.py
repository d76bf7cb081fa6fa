"""The vendors' SDKs and a plain HTTP client, aimed at a fake provider directly or through a Proxy."""

import http.client
import ssl
from contextlib import closing, contextmanager
from functools import cached_property
from urllib.parse import urlsplit

import anthropic
import httpx2
import openai
from google import genai
from websockets.sync import client as websocket

from tests.fakes.script import PATIENCE

KEY = "made-up-key"


class Clients:
    """Retries are off and the environment's proxy settings are ignored. Closes its connections after a `with` block."""

    def __init__(self, provider, proxy=None, *, ca_file=None):
        is_reverse = proxy is not None and proxy.mode.startswith("reverse")
        self.url = proxy.url if is_reverse else provider.url
        self._proxy_url = proxy.url if proxy and not is_reverse else None
        self._ca_file = (ca_file or (proxy or provider.tls).ca_file) if proxy or provider.tls else None
        self.http = httpx2.Client(proxy=self._proxy_url, verify=self._trust(), trust_env=False, timeout=PATIENCE)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()

    def post(self, request, *, content=None, headers=None):
        """Send a rendered conversation's bytes, or `content` in their place."""
        return self.http.send(self._build(request, content, headers))

    def stream(self, request, *, content=None, headers=None):
        """As `post`, but returns once the headers are in. Closing the response hangs up."""
        return self.http.send(self._build(request, content, headers), stream=True)

    @contextmanager
    def hanging_up(self, request, headers=None):
        """Send a request through a regular proxy, and hang up after the `with` block without waiting for a reply."""
        connection = http.client.HTTPSConnection(urlsplit(self._proxy_url).netloc, context=self._trust())
        with closing(connection):
            connection.set_tunnel(urlsplit(self.url).netloc)
            connection.request("POST", request.path, request.raw, headers or {})
            yield

    def _trust(self):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if self._ca_file:
            context.load_verify_locations(self._ca_file)
        return context

    def _build(self, request, content, headers):
        return self.http.build_request(
            "POST",
            self.url + request.path,
            content=request.raw if content is None else content,
            headers={"content-type": "application/json", **(headers or {})},
        )

    def ask(self, request):
        """Send a rendered conversation through its vendor's SDK, and return the text of the reply."""
        body, streams = request.body, request.body.get("stream")
        if request.path == "/v1/messages":
            reply = self.anthropic.messages.create(**body)
            if streams:
                return "".join(event.delta.text for event in reply if event.type == "content_block_delta")
            return reply.content[0].text
        if request.path == "/v1/chat/completions":
            reply = self.openai.chat.completions.create(**body)
            if streams:
                return "".join(choice.delta.content or "" for chunk in reply for choice in chunk.choices)
            return reply.choices[0].message.content
        if request.path == "/v1/responses":
            reply = self.openai.responses.create(**body)
            if streams:
                return "".join(event.delta for event in reply if event.type == "response.output_text.delta")
            return reply.output_text
        return self._ask_gemini(request)

    def _ask_gemini(self, request):
        model, _, method = request.path.rpartition("/")[2].partition(":")
        config = {name: value for name, value in request.body.items() if name != "contents"}
        arguments = {"model": model, "contents": request.body["contents"], "config": config}
        if method.startswith("stream"):
            return "".join(chunk.text or "" for chunk in self.gemini.models.generate_content_stream(**arguments))
        return self.gemini.models.generate_content(**arguments).text

    @property
    def anthropic(self):
        return anthropic.Anthropic(api_key=KEY, base_url=self.url, http_client=self.http, max_retries=0)

    @property
    def openai(self):
        return openai.OpenAI(api_key=KEY, base_url=f"{self.url}/v1", http_client=self.http, max_retries=0)

    @cached_property  # this SDK closes a client that is collected
    def gemini(self):
        options = genai.types.HttpOptions(base_url=self.url, httpx_client=self.http)
        return genai.Client(api_key=KEY, http_options=options)

    def responses_socket(self):
        """The openai SDK's Responses WebSocket, for a `with` block."""
        return self.openai.responses.connect(websocket_connection_options=self._socket_options(), max_retries=0)

    def socket(self, path="/v1/responses", headers=None):
        """A bare WebSocket, for a `with` block."""
        url = self.url.replace("http", "ws", 1) + path
        return websocket.connect(url, additional_headers=headers, max_size=None, **self._socket_options())

    def _socket_options(self):
        # This client reads in one thread and writes in another, so TLS 1.3's session tickets race its first write.
        trust = self._trust()
        trust.maximum_version = ssl.TLSVersion.TLSv1_2
        return {"proxy": self._proxy_url, "ssl": trust if self.url.startswith("https") else None}
