"""The vendors' SDKs and a plain HTTP client, aimed at a fake provider directly or through a Proxy."""

import ssl
from functools import cached_property

import anthropic
import httpx2
import openai
from google import genai

from tests.fakes.script import PATIENCE

KEY = "made-up-key"


class Clients:
    """Retries are off and the environment's proxy settings are ignored. Closes its connections after a `with` block."""

    def __init__(self, provider, proxy=None):
        is_reverse = proxy is not None and proxy.mode.startswith("reverse")
        self.url = proxy.url if is_reverse else provider.url
        self._proxy_url = proxy.url if proxy and not is_reverse else None
        self._trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        if proxy or provider.tls:
            self._trust.load_verify_locations((proxy or provider.tls).ca_file)
        self.http = httpx2.Client(proxy=self._proxy_url, verify=self._trust, trust_env=False, timeout=PATIENCE)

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

    def _build(self, request, content, headers):
        return self.http.build_request(
            "POST",
            self.url + request.path,
            content=request.raw if content is None else content,
            headers={"content-type": "application/json", **(headers or {})},
        )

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
        secure = {"ssl": self._trust} if self.url.startswith("https") else {}
        options = {"proxy": self._proxy_url, **secure}
        return self.openai.responses.connect(websocket_connection_options=options, max_retries=0)
