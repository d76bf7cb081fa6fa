"""Finds the recalls in a request's newest turn, and the hidden content from which they are answered."""

from pxcache_core.agents.commands import recalled_ids
from pxcache_core.costs.planner import is_nearly_full
from pxcache_core.pipeline.resume import Resumed
from pxcache_core.prompt.jsonio import Unreadable
from pxcache_core.steps import recall
from pxcache_core.store.records import Form

_SHARE_HELD = 0.6  # of the window, which the earlier turns of a delta are assumed to fill


class HistoryNeeded(Unreadable):
    """A delta recalls text from turns that the proxy does not hold, so the client must send its whole conversation."""

    def __init__(self, response: str) -> None:
        super().__init__("pxcache needs the whole conversation once, to return the text that the model has recalled.")
        self.response = response  # the id that the delta continues


def require_history(parent: Resumed) -> None:
    """Raise HistoryNeeded if only a resend can answer a recall, and the client is known to resend."""
    checkpoint = parent.checkpoint
    if checkpoint.held.is_complete or not checkpoint.parsed.request.can_resend:
        return
    ids = (ident for command in _recalls(parent).values() for ident in recalled_ids(command))
    if any(checkpoint.hidden_content().lacks(ident) for ident in ids):
        raise HistoryNeeded(parent.context.prompt.continues)


def answers(parent: Resumed) -> dict[int, Form]:
    """Return a form for each new result of a recall, by block index."""
    commands = _recalls(parent)
    if not commands:
        return {}
    checkpoint = parent.checkpoint
    context = parent.context
    hidden = checkpoint.hidden_content()
    if not hidden.by_id and hidden.is_complete and (parent.settings.is_passive or checkpoint.parsed.request.bypass):
        return {}  # no note has promised anything, so the request stays as it is
    tokens = sum(context.estimator.blocks(checkpoint.sent))
    if checkpoint.lineage.resumed:
        tokens += round(_SHARE_HELD * context.model.window)

    def fits(text: str) -> bool:
        nonlocal tokens
        tokens += context.estimator.text(text)
        return not is_nearly_full(tokens, context.model.window)

    blocks = context.prompt.blocks
    return {index: recall.answer(blocks[index], command, hidden, fits) for index, command in commands.items()}


def _recalls(parent: Resumed) -> dict[int, str]:
    """Return each command of the newest turn that recalls, by the index of its result, if that is new."""
    context = parent.context
    commands = {}
    for block in context.prompt.newest_turn:
        use = context.use(block)
        is_open = block.index not in parent.checkpoint.forms.blocks and block.index >= context.frozen
        if use and is_open and not (block.fixed or use.name.endswith(".stderr")) and recalled_ids(use.command):
            commands[block.index] = use.command
    return commands
