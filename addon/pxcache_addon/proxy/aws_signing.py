"""Signs a changed request again with the user's own AWS credentials, if those are the ones that signed it.

The client's signature is checked first, so only a holder of the secret key ever gets another one. The new signature
keeps the client's date, scope and session token, and so expires when the client's would have.
"""

import hmac
import logging
import re
import threading
import time
from dataclasses import dataclass, field
from hashlib import sha256
from typing import TYPE_CHECKING

from mitmproxy import http

from pxcache_addon.proxy.flows import RequestHeaders, is_reverse
from pxcache_core.prompt.lru import Lru

if TYPE_CHECKING:
    from botocore.credentials import ReadOnlyCredentials

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=(?P<key_id>[^/]{1,128})/\d{8}/(?P<region>[\w-]+)/(?P<service>[\w-]+)/aws4_request, ?"
    r"SignedHeaders=(?P<headers>[^,]+), ?Signature=(?P<signature>[0-9a-f]{64})"
)
_BODY_HASH = "x-amz-content-sha256"
_OWN_HEADERS = "x-pxcache"  # how the names of the headers that are meant for pxcache begin
# Each of these makes a new key, which no client can have signed with, and the first may prompt for a code.
_KEY_MAKERS = ("assume-role", "assume-role-with-web-identity", "sso")
_MOST_KEYS = 64
_LOOK_AGAIN_S = 60


class NotSignable(Exception):
    """The request must go as it came. The message says why, and holds no credential."""


@dataclass(frozen=True)
class Signer:
    """Holds the credentials that signed one request, and the scope and headers that the client chose."""

    credentials: "ReadOnlyCredentials" = field(repr=False)
    region: str
    service: str
    header_names: tuple[str, ...]

    def sign(self, request: http.Request) -> None:
        """Make the request's signature fit its present body and headers, less those that are meant for pxcache."""
        kept = tuple(name for name in self.header_names if not name.startswith(_OWN_HEADERS))
        for name in set(self.header_names).difference(kept):
            request.headers.pop(name, None)
        body_hash = _hash_of_body(request)
        if _BODY_HASH in request.headers:
            request.headers[_BODY_HASH] = body_hash
        scope, signature = self._signed(request, kept, request.host_header or "", body_hash)
        authorization = f"AWS4-HMAC-SHA256 Credential={scope}, SignedHeaders={';'.join(kept)}, Signature={signature}"
        request.headers["authorization"] = authorization

    def gives(self, signature: str, request: http.Request, hosts: list[str]) -> bool:
        """Return whether these credentials give that signature for the request, under one of these host names."""
        body_hash = _hash_of_body(request)  # The hash in a header could belong to another body.
        expected = (self._signed(request, self.header_names, host, body_hash)[1] for host in hosts)
        return any(hmac.compare_digest(signature, one) for one in expected)

    def _signed(self, request: http.Request, names: tuple[str, ...], host: str, body_hash: str) -> tuple[str, str]:
        """Return the scope and the signature. botocore's `add_auth` would choose a date and headers of its own."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        headers = http.Headers()
        for name in names:  # over HTTP/2, the SDK for JavaScript signs `:authority`
            headers[name] = host if name in ("host", ":authority") else ",".join(request.headers.get_all(name))
        copy = AWSRequest(request.method, f"https://host{request.path}", {_BODY_HASH: body_hash})
        copy.context["timestamp"] = request.headers.get("x-amz-date", "")
        auth = SigV4Auth(self.credentials, self.service, self.region)
        auth.headers_to_sign = lambda request: headers  # type: ignore[method-assign, assignment, return-value]
        return auth.scope(copy), str(auth.signature(auth.string_to_sign(copy, auth.canonical_request(copy)), copy))


class OwnCredentials:
    """Keeps the user's AWS credentials as botocore finds them, and looks again when a client's key changes."""

    def __init__(self) -> None:
        self._found: Lru[str, ReadOnlyCredentials] = Lru(_MOST_KEYS)  # by key id
        self._next_look: Lru[str, float] = Lru(_MOST_KEYS)
        self._looking = threading.Lock()

    def signer_of(self, flow: http.HTTPFlow) -> Signer:
        """Return what signs the flow's request again. This may block. Raises NotSignable."""
        header = _AUTHORIZATION.fullmatch(flow.request.headers.get("authorization", ""))
        if header is None or RequestHeaders(flow.request).has_checksum:
            raise NotSignable("only a Signature Version 4 in the Authorization header can be made again")
        try:
            return self._checked(header, flow)
        except NotSignable:
            self._look_for(header["key_id"])
        return self._checked(header, flow)

    def _checked(self, header: re.Match[str], flow: http.HTTPFlow) -> Signer:
        credentials = self._found.get(header["key_id"])
        if credentials is None:
            raise NotSignable("its AWS access key is not the one that pxcache finds")
        signer = Signer(credentials, header["region"], header["service"], tuple(header["headers"].split(";")))
        if not signer.gives(header["signature"], flow.request, _host_names(flow)):
            raise NotSignable("its signature is not the one that your AWS secret key gives")
        return signer

    def _look_for(self, key_id: str) -> None:
        """Load the credentials, at most once a minute for one key, since that may start a program or ask a service."""
        with self._looking:
            if time.monotonic() >= (self._next_look.get(key_id) or 0):
                self._next_look.put(key_id, time.monotonic() + _LOOK_AGAIN_S)
                found = _load_credentials()
                if found:
                    self._found.put(found.access_key or "", found)


def _load_credentials() -> "ReadOnlyCredentials | None":
    from botocore.session import Session

    logging.getLogger("botocore").setLevel(logging.ERROR)  # mitmproxy would show its notes as its own
    try:
        session = Session()
        for name in _KEY_MAKERS:
            session.get_component("credential_provider").remove(name)
        credentials = session.get_credentials()
        return credentials.get_frozen_credentials() if credentials else None
    except Exception as error:  # a credential process can fail in any way, and its words may hold a secret
        raise NotSignable(f"botocore could not load your AWS credentials ({type(error).__name__})") from None


def _host_names(flow: http.HTTPFlow) -> list[str]:
    """Return the host names that the client may have signed. In reverse mode, mitmproxy has replaced its own."""
    address, port = flow.client_conn.sockname[:2]
    names = [flow.request.host_header or ""]
    if is_reverse(flow.client_conn):
        literal = f"[{address}]" if ":" in address else address
        names += [f"localhost:{port}", f"{literal}:{port}"]
    return names


def _hash_of_body(request: http.Request) -> str:
    return sha256(request.raw_content or b"").hexdigest()
