"""Reads the request that Bedrock's CountTokens holds, so that a count gets the same rewrite as the request itself."""

import base64
from dataclasses import dataclass, field, replace
from typing import Any

from pxcache_core.formats import ANTHROPIC, Route
from pxcache_core.formats.base import dig
from pxcache_core.prompt.jsonio import Document, Json, Unreadable, dumps, parse


@dataclass(frozen=True)
class _HeldConverse(Document):
    holder: Json = field(kw_only=True)

    def encode(self, value: Any) -> bytes:
        return super().encode(self.holder | {"input": {"converse": value}})


@dataclass(frozen=True)
class _HeldInvoke(Document):
    holder: Json = field(kw_only=True)

    def encode(self, value: Any) -> bytes:
        body = base64.b64encode(super().encode(value)).decode()
        return dumps(self.holder | {"input": {"invokeModel": {"body": body}}})


def counted_request(route: Route, data: bytes) -> tuple[Route, Document]:
    """Return the route and body of the request to be counted. That body encodes as a whole count. Raises Unreadable."""
    outer = parse(data)
    if isinstance(converse := dig(outer.value, "input", "converse"), dict):
        return route, _HeldConverse(converse, outer.has_stand_ins, holder=outer.value)
    try:
        inner = parse(base64.b64decode(dig(outer.value, "input", "invokeModel", "body")))
    except (TypeError, ValueError):
        raise Unreadable("not a CountTokens request: it holds no Converse input, nor JSON for InvokeModel") from None
    if not dig(inner.value, "anthropic_version"):
        raise Unreadable("a CountTokens request in the format of a model other than Claude")
    return replace(route, wire=ANTHROPIC), _HeldInvoke(inner.value, inner.has_stand_ins, holder=outer.value)
