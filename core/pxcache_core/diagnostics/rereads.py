"""What re-reads cost a request, and what the holdout counts of it."""

from collections import Counter
from collections.abc import Sequence

from pxcache_core.agents.content import REMINDER, unwrap
from pxcache_core.diagnostics.billing import Bill
from pxcache_core.diagnostics.event import Holdout, Rereads
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.steps.hidden_lines import LEAST_CHARS, MOSTLY, key_of, lines_of


def charges(exchange: Exchange, bill: Bill) -> list[Rereads]:
    """Return, by step, the part of the direct bill that exists only because the agent fetched hidden text again.

    That is the whole request if its newest turn holds nothing else, and otherwise the tokens of the re-reads.
    """
    blocks, pricing = exchange.prompt.blocks, exchange.context.pricing
    forms = exchange.forms.blocks
    steps = {index: form.reread for index, form in forms.items() if form.reread}
    if not (steps and bill.direct_units):
        return []
    newest = [block.index for block in _newest(blocks) if block.in_chain]
    is_extra = bool(newest) and all(index in steps for index in newest)
    results, tokens = Counter[str](), Counter[str]()
    units = dict.fromkeys(sorted(steps.values()), 0.0)
    for index, size in zip(steps, exchange.context.estimator.blocks([blocks[at] for at in steps]), strict=True):
        step, is_new = steps[index], index in newest
        results[step] += is_new
        if is_new:  # a recall's result is short as the client has it, and long as it goes out
            text = forms[index].text
            tokens[step] += exchange.context.estimator.text(text) if text else size
        if is_extra:
            units[step] += is_new * bill.direct_units / len(newest)
        else:
            units[step] += size * (pricing.write if is_new else pricing.read)
    price = None if bill.direct_usd is None else bill.direct_usd / bill.direct_units
    return [
        Rereads(step, results[step], tokens[step], round(cost, 1), None if price is None else cost * price)
        for step, cost in units.items()
        if cost
    ]


def holdout_of(exchange: Exchange) -> Holdout | None:
    """Return what the holdout counts of a request. It goes by the client's own text, so both groups count alike."""
    if exchange.turn is None or not exchange.turn.group:
        return None
    newest = _newest(exchange.prompt.blocks)
    texts = (block.text.strip() for block in newest if block.kind is Kind.TEXT)
    is_typed = any(not (text.startswith(REMINDER) and text.endswith(">")) for text in texts)
    is_typed &= not any(block.kind is Kind.RESULT for block in newest)
    return Holdout(exchange.turn.group, exchange.turn.conversation.hex()[:16], is_typed, _repeated(exchange, newest))


def _newest(blocks: Sequence[Block]) -> list[Block]:
    return [block for block in blocks if block.turn == blocks[-1].turn and not block.static]


def _repeated(exchange: Exchange, newest: list[Block]) -> int:
    """Return how many of the newest results consist mostly of lines that earlier results held."""
    results = [block for block in exchange.prompt.blocks if block.kind is Kind.RESULT and not block.for_program]
    lines: list[frozenset[int]] = exchange.memo.map("result lines", results, _line_keys)
    first = sum(block.turn < newest[-1].turn for block in results) if newest else len(results)
    repeated = 0
    for block, own in zip(results[first:], lines[first:], strict=True):
        if own and len(block.text) >= LEAST_CHARS:
            seen = frozenset[int]().union(*(own & earlier for earlier in lines[:first]))
            repeated += len(seen) >= MOSTLY * len(own)
    return repeated


def _line_keys(block: Block, _: frozenset[int] | None) -> frozenset[int]:
    return frozenset(map(key_of, lines_of(unwrap(block.text)[0])))
