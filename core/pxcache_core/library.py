"""Rewriting and drawing for programs that have no proxy."""

import math
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import SplitResult, urlsplit

import msgspec

from pxcache_core import wire
from pxcache_core.content import bucket_of
from pxcache_core.diagnose.ending import Ended
from pxcache_core.engine import Engine
from pxcache_core.jsonio import Json, Unreadable, dumps, parse
from pxcache_core.ledger.chain import digest
from pxcache_core.ledger.store import Ledger
from pxcache_core.lru import Lru
from pxcache_core.models import ModelTable
from pxcache_core.pipeline.job import Request
from pxcache_core.pipeline.prepare import Exchange, retract
from pxcache_core.settings import Settings
from pxcache_core.steps.imaging import drawn_text, page_style, sheet_chars
from pxcache_core.tokens import Calibration, Estimator
from pxcache_core.typeset.facts import fact_sheet
from pxcache_core.typeset.layout import lay_out, legend
from pxcache_core.typeset.pages import draw
from pxcache_core.wire.stream import ReplyReader

_BASE_PATH = re.compile(r"(?:^|/v\d\w{0,9}(?:/openai)?|/anthropic)/?$")  # as an SDK's base URL ends


@dataclass(frozen=True)
class Transformed:
    body: bytes
    changed: bool
    beta: str  # to add to the `anthropic-beta` header, if not empty
    warnings: list[str]
    _engine: Engine = field(repr=False)
    _exchange: Exchange = field(repr=False)

    def settle(self, reply: bytes | str | Json, status: int = 200) -> Json:
        """Learn from the provider's reply, streamed or not, and return the event for this request."""
        reader, request = ReplyReader(self._exchange.job.route.wire), self._exchange.job.request
        reader.feed(_as_bytes(reply))
        name = digest(request.body, str(request.at)).hex()[:12]
        event = self._engine.settle(self._exchange, Ended(name, reader.close(), status)).event
        return dict(msgspec.json.decode(msgspec.json.encode(event)))

    def retract(self, status: int) -> "Transformed | None":
        """After a refusal, the request to send in its place; None if the refusal is not pxcache's doing."""
        again = retract(self._exchange, status)
        return _transformed(self._engine, again) if again else None


@dataclass(frozen=True)
class Rendered:
    pages: list[bytes]  # PNG files
    sizes: list[tuple[int, int]]
    legend: str  # tells a model how to read the pages
    fact_sheet: str
    text_tokens: int
    image_tokens: int  # of the pages, the legend and the fact sheet
    missing: dict[str, int]  # characters drawn as their code point


def transform(
    body: bytes | str | Json,
    ledger: Ledger,
    *,
    now: float,
    url: str = "",
    profile: str = "balanced",
    models: str = "",
    **options: Any,
) -> Transformed:
    """The request to send in place of `body`. Every request of a conversation must use the same `ledger`.

    `now` is in seconds since the epoch. Without a `url`, the format is told from the body's shape.
    `models` is TOML to merge over the model table.
    Raises Unreadable for a body that is no LLM request, and ValueError for a bad argument or option.
    """
    if isinstance(ledger, type) or not all(hasattr(ledger, method) for method in ("read", "add", "put")):
        raise ValueError(f"ledger must be a MemoryLedger(), a SqliteLedger(path) or the like, not {ledger!r}")
    if not (isinstance(now, int | float) and math.isfinite(now)):
        raise ValueError(f"now must be a number of seconds, as from time.time(), not {now!r}")
    data, parts, engine = _as_bytes(body), _split(url), Engine(ledger, ModelTable(models))
    path = wire.usual_path(parse(data).value) if _BASE_PATH.search(parts.path) else parts.path
    request = Request(parts.hostname or "", path, data, now)
    return _transformed(engine, engine.prepare(request, Settings.of(profile, **options)))


def render(text: str, model: str, *, models: str = "", **options: Any) -> Rendered:
    """`text` as the pages that the proxy would draw for `model`. `models` is TOML to merge over the model table.

    Raises ValueError for a model without vision, or a bad option.
    """
    settings, rules = Settings.of(**options), ModelTable(models).find("", model)
    if rules.vision is None:
        raise ValueError(f"the model table has no image rules for {model!r}")
    style, bucket = page_style(rules.vision, settings), bucket_of(text)
    layout = lay_out(drawn_text(text, bucket, settings), style)
    facts = fact_sheet(text, lambda _: False, sheet_chars(len(text), settings))
    estimator = Estimator(rules, Calibration(), Lru(1))
    return Rendered(
        pages=list(draw(layout)),
        sizes=list(layout.sizes),
        legend=legend(style),
        fact_sheet=facts,
        text_tokens=estimator.text(text, bucket),
        image_tokens=rules.vision.tokens(layout.sizes) + estimator.text(f"{legend(style)}\n{facts}"),
        missing=dict(layout.missing.most_common()),
    )


def _transformed(engine: Engine, exchange: Exchange) -> Transformed:
    return Transformed(exchange.body, exchange.changed, exchange.rewrite.beta, exchange.warnings, engine, exchange)


def _split(url: str) -> SplitResult:
    """Of a URL with or without its scheme, or of a path alone."""
    text = str(url or "")  # the SDKs keep theirs as objects
    return urlsplit(text if "://" in text or text.startswith("/") else f"//{text}")


def _as_bytes(value: bytes | str | Json) -> bytes:
    try:
        return value if isinstance(value, bytes) else value.encode() if isinstance(value, str) else dumps(value)
    except (TypeError, UnicodeEncodeError):
        raise Unreadable("holds a value that JSON cannot express; pass the bytes that would be sent") from None
