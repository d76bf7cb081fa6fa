"""A provider that checks Signature Version 4 as AWS specifies it, with no code of botocore's."""

import hmac
import re
from hashlib import sha256
from urllib.parse import quote

from tests.fakes.provider import FakeProvider

BEARER_KEY = "made-up-bedrock-key"

_AUTHORIZATION = re.compile(r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), ?SignedHeaders=(\S+), ?Signature=(\w+)")


def offline_environment(folder):
    """Variables with which botocore finds only the credentials in `folder`, and asks no metadata service."""
    files = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials", "BOTO_CONFIG": "boto"}
    for name in files.values():
        (folder / name).touch()
    return {"AWS_EC2_METADATA_DISABLED": "true"} | {variable: str(folder / name) for variable, name in files.items()}


def signature(secret, scope, names, path, headers, body):
    """The signature of a POST. `names` are those of the signed headers, joined by semicolons."""
    path, _, query = path.partition("?")
    listed = "".join(f"{name}:{' '.join(headers[name].split())}\n" for name in names.split(";"))
    request = ["POST", quote(path), "&".join(sorted(query.split("&"))), listed, names, sha256(body).hexdigest()]
    digest = sha256("\n".join(request).encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), f"AWS4-HMAC-SHA256\n{headers['x-amz-date']}\n{scope}\n{digest}"):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()


class Bedrock(FakeProvider):
    """Answers 403 unless a request has BEARER_KEY or a valid signature. `secrets` holds the keys by their ids."""

    def __init__(self, secrets, **options):
        super().__init__(**options)
        self.secrets = secrets

    def _read(self, exchange):
        if self._is_authentic(exchange.path, exchange.headers, exchange.raw):
            super()._read(exchange)
        else:
            exchange.status, exchange.refusal = 403, "The request signature does not match"
            exchange.response = {"message": exchange.refusal}

    def _is_authentic(self, path, headers, body):
        if not (found := _AUTHORIZATION.fullmatch(headers.get("authorization", ""))):
            return headers.get("authorization") == f"Bearer {BEARER_KEY}"
        key_id, scope, names, given = found.groups()
        describes_body = headers.get("x-amz-content-sha256") in (None, sha256(body).hexdigest())
        headers = headers | {":authority": headers["host"]}  # it stands for the host in HTTP/2
        return describes_body and given == signature(self.secrets[key_id], scope, names, path, headers, body)
