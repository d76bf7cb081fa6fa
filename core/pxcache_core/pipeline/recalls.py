"""Finds the recalls in a request's newest turn, and the hidden content from which they are answered."""

from pxcache_core.agents.tools import Use
from pxcache_core.pipeline.resume import Resumed
from pxcache_core.prompt.blocks import Block
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.steps import recall
from pxcache_core.store.records import Form

# The share of the context window that a request may fill with what it recalls. A delta does not show its earlier turns.
_SHARE = 0.85
_SHARE_FOR_DELTA = 0.25


class HistoryNeeded(Unreadable):
    """A delta recalls text from turns that the proxy does not hold, so the client must send its whole conversation."""

    def __init__(self, response: str) -> None:
        super().__init__("pxcache needs the whole conversation once, to return the text that the model has recalled.")
        self.is_for_epoch = False
        self.response = response  # the id that the delta continues


def require_history(parent: Resumed) -> None:
    """Raise HistoryNeeded if only a resend can answer a recall, and the client is known to resend."""
    checkpoint = parent.checkpoint
    if checkpoint.held.is_complete or not checkpoint.parsed.request.can_resend:
        return
    ids = [ident for block, use in _recalls(parent) for ident in recall.asked_ids(block, use)]
    if ids and any(map(checkpoint.hidden_content().lacks, ids)):
        raise HistoryNeeded(parent.context.prompt.continues)


def answers(parent: Resumed) -> dict[int, Form]:
    """Return a form for each new result of a recall, by block index."""
    recalls = _recalls(parent)
    if not recalls:
        return {}
    checkpoint = parent.checkpoint
    context = parent.context
    hidden = checkpoint.hidden_content()
    if not hidden.by_id and hidden.is_complete and (parent.settings.is_passive or checkpoint.parsed.request.bypass):
        return {}  # no note has promised anything, so the request stays as it is
    hidden = hidden._replace(by_id={**dict(recall.own_results(context.prompt.blocks)), **hidden.by_id})
    share = _SHARE_FOR_DELTA if checkpoint.lineage.resumed else _SHARE
    tokens = round(share * context.model.window) - sum(context.estimator.blocks(checkpoint.sent))
    room = recall.Room(tokens, context.estimator.text)
    return {block.index: recall.answer(block, use, hidden, room) for block, use in recalls}


def _recalls(parent: Resumed) -> list[tuple[Block, Use]]:
    """Return each new result of the newest turn whose call recalls, with that call."""
    context = parent.context
    recalls = []
    for block in context.prompt.newest_turn:
        use = context.use(block)
        is_new = block.index not in parent.checkpoint.forms.blocks and block.index >= context.frozen
        if use and is_new and not block.fixed and recall.asked_ids(block, use):
            recalls.append((block, use))
    return recalls
