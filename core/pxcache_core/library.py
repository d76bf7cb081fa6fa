"""Rewriting and drawing for programs that have no proxy."""

import math
import re
import weakref
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, cast
from urllib.parse import SplitResult, urlsplit

import msgspec

from pxcache_core import formats
from pxcache_core.agents.content import bucket_of
from pxcache_core.agents.tools import ToolCatalog
from pxcache_core.catalog.models import ModelTable
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.conversation.request import Request
from pxcache_core.costs.tokens import Calibration, Estimator
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.engine import Engine
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.prompt.bad_input import BadInput
from pxcache_core.prompt.jsonio import Json, as_bytes, parse, try_parse
from pxcache_core.prompt.lru import Lru
from pxcache_core.rendering.facts import fact_sheet
from pxcache_core.steps.renderer import ImageOptions
from pxcache_core.steps.settings import Settings
from pxcache_core.store.chain import digest
from pxcache_core.store.interface import Ledger
from pxcache_core.typeset.layout import lay_out, legend
from pxcache_core.typeset.pages import draw

_BASE_PATH = re.compile(r"(?:^|/v\d\w{0,9}(?:/openai)?|/anthropic)/?$")  # as an SDK's base URL ends
_engines: dict[tuple[int, str], Engine] = {}
_model_table = lru_cache(8)(ModelTable)
_tool_catalog = lru_cache(1)(ToolCatalog)


@dataclass(frozen=True)
class Transformed:
    body: bytes
    changed: bool
    beta: str  # to add to the `anthropic-beta` header, if not empty
    warnings: list[str]
    _ledger: Ledger = field(repr=False)  # keeps it alive, which the engine does not
    _engine: Engine = field(repr=False)
    _exchange: Exchange = field(repr=False)

    def settle(self, reply: object, status: int = 200) -> Json:
        """Learn from the provider's reply, and return the event for this request.

        The reply is the bytes or text of a whole reply or stream, a dict, or the object that an SDK made of it.
        """
        request = self._exchange.request
        reader = ReplyReader(self._exchange.wire)
        reader.feed(as_bytes(reply))
        name = digest(request.body, str(request.at)).hex()[:12]
        event = self._engine.settle(self._exchange, Outcome(name, reader.close(), status)).event
        return dict(msgspec.json.decode(msgspec.json.encode(event)))

    def retract(self, status: int) -> "Transformed | None":
        """After a refusal, return the request to send in its place; None if the refusal is not pxcache's doing."""
        again = self._engine.retract(self._exchange, status)
        return _transformed(self._ledger, self._engine, again) if again else None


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
    """Return the request to send in place of `body`. Every request of a conversation must use the same `ledger`.

    `now` is in seconds since the epoch. Without a `url`, the format is told from the body's shape.
    `models` is TOML to merge over the model table.
    Raises Unreadable for a body that is no LLM request, and ValueError for a bad argument or option.
    """
    if isinstance(ledger, type) or not all(hasattr(ledger, method) for method in ("read", "add", "put")):
        raise ValueError(f"ledger must be a MemoryLedger(), a SqliteLedger(path) or the like, not {ledger!r}")
    if not (isinstance(now, int | float) and math.isfinite(now)):
        raise ValueError(f"now must be a number of seconds, as from time.time(), not {now!r}")
    data = as_bytes(body)
    parts = _split(url)
    engine = _engine(ledger, models)
    path = parts.path
    if _BASE_PATH.search(path):
        path = formats.usual_path(try_parse(data) or parse(data).value)
    # The caller sets the headers, and so must ask for the updates that need a beta.
    request = Request(parts.hostname or "", path, data, now, keeps_betas=not options.get("append_changes"))
    return _transformed(ledger, engine, engine.prepare(request, Settings.of(profile, **options)))


def render(text: str, model: str, *, models: str = "", **options: Any) -> Rendered:
    """Return `text` as the pages that the proxy would draw for `model`. `models` is as for `transform`.

    Raises ValueError for a model without vision, or a bad option.
    """
    imaging = Settings.of(**options)[ImageOptions]
    rules = _model_table(models).find("", model)
    if rules.vision is None:
        raise BadInput(f"the model table has no image rules for {model!r}")
    style = imaging.style(rules.vision)
    bucket = bucket_of(text)
    layout = lay_out(imaging.drawn_text(text, bucket), style)
    facts = fact_sheet(text, lambda _: False, imaging.sheet_chars(len(text)))
    estimator = Estimator(rules, Calibration(), Lru(1))
    return Rendered(
        pages=list(draw(layout)),
        sizes=list(layout.sizes),
        legend=legend(style),
        fact_sheet=facts,
        text_tokens=estimator.exact_text(text, bucket),
        image_tokens=rules.vision.tokens(layout.sizes) + estimator.exact_text(f"{legend(style)}\n{facts}"),
        missing=dict(layout.missing.most_common()),
    )


def _engine(ledger: Ledger, models: str) -> Engine:
    """Return the engine for a ledger. It lasts as long as the ledger, so that its conversations serve the next call."""
    key = id(ledger), models
    engine = _engines.get(key)
    if engine is None:
        table = _model_table(models)
        try:
            engine = _engines[key] = Engine(cast(Ledger, weakref.proxy(ledger)), table, _tool_catalog())
        except TypeError:  # its class has slots
            return Engine(ledger, table, _tool_catalog())
        weakref.finalize(ledger, _engines.pop, key, None)
    return engine


def _transformed(ledger: Ledger, engine: Engine, exchange: Exchange) -> Transformed:
    return Transformed(exchange.body, exchange.changed, exchange.beta, exchange.warnings, ledger, engine, exchange)


def _split(url: str) -> SplitResult:
    """Split a URL with or without its scheme, or a path alone."""
    text = str(url or "")  # the SDKs keep theirs as objects
    return urlsplit(text if "://" in text or text.startswith("/") else f"//{text}")
