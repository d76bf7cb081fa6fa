"""Times `Engine.prepare` in this process, early and late in a conversation."""

import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import count, islice
from pathlib import Path
from statistics import median

import orjson

from pxcache_addon.sqlite_ledger import SqliteLedger
from pxcache_core.conversation.request import Request
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.engine import Engine
from pxcache_core.formats.stream import ReplyReader
from pxcache_core.steps.settings import Settings

from .rig import Invalid
from .talk import MODEL, Talk
from .upstream import Ticket, Upstream

_SECONDS_A_TURN = 5


def prepare_seconds(profile: str, turns: tuple[int, ...], samples: int = 31) -> list[float]:
    """Return the median time around each of `turns`. A conversation runs up to each, and they then take turns."""
    with tempfile.TemporaryDirectory() as folder, closing(SqliteLedger(Path(folder, "ledger.sqlite3"))) as ledger:
        engine = Engine(ledger)
        settings = Settings.of(profile, epoch_min_tokens=0)  # so that early and late turns are both reviewed
        conversations = [
            islice(_converse(engine, settings, Talk(seed)), turn - samples // 2, turn - samples // 2 + samples)
            for seed, turn in enumerate(turns)
        ]
        return [median(seconds) for seconds in zip(*zip(*conversations, strict=True), strict=True)]


def _converse(engine: Engine, settings: Settings, talk: Talk) -> Iterator[float]:
    """Yield the seconds that each request took to prepare. Every turn adds one short tool result."""
    upstream = Upstream()
    for turn in count():
        request = Request("api.anthropic.com", "/v1/messages", talk.request(), turn * _SECONDS_A_TURN)
        start = time.perf_counter()
        exchange = engine.prepare(request, settings)
        seconds = time.perf_counter() - start
        if exchange.warnings or exchange.turn is None:
            raise Invalid(f"pxcache did not treat a request as a plain turn: {exchange.warnings}")
        ticket, reader = Ticket(talk.seed, talk.advance([talk.test(3)])), ReplyReader(exchange.wire)
        reply = {"model": MODEL, "content": ticket.answer, "stop_reason": "tool_use"}
        reader.feed(orjson.dumps(reply | {"type": "message", "usage": upstream.usage(ticket, exchange.body)}))
        engine.settle(exchange, Outcome(f"{talk.seed}-{turn}", reader.close()))
        yield seconds
