"""A request as it goes out, with all that is needed to account for its reply."""

from enum import StrEnum

from pxcache_core.pipeline.holdout import HELD_OUT
from pxcache_core.pipeline.resume import Resumed
from pxcache_core.pipeline.rewrite import Rewrite
from pxcache_core.store.records import Turn


class Role(StrEnum):
    """What a request is to its conversation."""

    TURN = "turn"
    SIDE = "side"
    COUNT = "count"


class Exchange:
    def __init__(self, parent: Resumed, done: Rewrite, role: Role, turn: Turn | None = None, fault: str = "") -> None:
        parsed = done.checkpoint.parsed
        self.role, self.checkpoint, self.changes, self.context = role, done.checkpoint, done.changes, parent.context
        self.request, self.wire, self.prompt, self.model = (
            parsed.request,
            parsed.route.wire,
            parsed.prompt,
            self.context.model,
        )
        self.route = parsed.route
        self.document = parsed.document
        self.forms = done.checkpoint.forms
        self.applied = done.checkpoint.applied
        self.memo = done.checkpoint.totals
        self.match, self.settings, self.cache = done.checkpoint.lineage, parent.settings, parent.cache
        self.recurrence = parent.recurrence
        self.turn = turn  # as the ledger has it; None if nothing of the request is stored
        self.is_renewable = self.request.renewable and parent.group != HELD_OUT
        self.fault = fault  # of the ledger
        self.warnings, self.fallback = done.warnings, done.fallback
        self.changed = done.body is not None
        self.blocks, self.beta = done.outgoing.blocks, done.outgoing.beta
        self.value = parsed.prompt.body if done.body is None else done.body
        self.body = parsed.document.encode(done.body) if self.changed else self.request.body
