"""Reads the request that Bedrock's CountTokens holds, so that a count gets the same rewrite as the request itself."""

import base64
from dataclasses import dataclass, field, replace
from typing import Any

from pxcache_core.formats import ANTHROPIC, Route
from pxcache_core.formats.fields import dig
from pxcache_core.prompt.jsonio import Document, Json, Unreadable, dumps, parse


@dataclass(frozen=True)
class _WrappedConverse(Document):
    wrapper: Json = field(kw_only=True)

    def encode(self, value: Any) -> bytes:
        return super().encode(self.wrapper | {"input": {"converse": value}})


@dataclass(frozen=True)
class _WrappedInvoke(Document):
    wrapper: Json = field(kw_only=True)

    def encode(self, value: Any) -> bytes:
        body = base64.b64encode(super().encode(value)).decode()
        return dumps(self.wrapper | {"input": {"invokeModel": {"body": body}}})


def counted_request(route: Route, data: bytes) -> tuple[Route, Document]:
    """Return the route and the body of the request that is to be counted. Raises Unreadable.

    Encoding an edited copy of that body wraps it in the CountTokens request again.
    """
    outer = parse(data)
    converse = dig(outer.value, "input", "converse")
    if isinstance(converse, dict):
        return route, _WrappedConverse(converse, outer.has_stand_ins, wrapper=outer.value)
    try:
        inner = parse(base64.b64decode(dig(outer.value, "input", "invokeModel", "body")))
    except (TypeError, ValueError):
        raise Unreadable("not a CountTokens request: it holds no Converse input, nor JSON for InvokeModel") from None
    if not dig(inner.value, "anthropic_version"):
        raise Unreadable("a CountTokens request in the format of a model other than Claude")
    return replace(route, wire=ANTHROPIC), _WrappedInvoke(inner.value, inner.has_stand_ins, wrapper=outer.value)
