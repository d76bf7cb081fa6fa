"""What re-reads cost a request, and what the holdout counts of it."""

from collections import Counter
from collections.abc import Mapping

from pxcache_core.agents.content import REMINDER
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.costs.prefixes import end_of_turn
from pxcache_core.diagnostics.event import Bill, Holdout, Rereads
from pxcache_core.prompt.blocks import Block, Kind
from pxcache_core.prompt.memo import common_length
from pxcache_core.steps.hidden_lines import LEAST_CHARS, MOSTLY, keys_of


def charges(exchange: Exchange, bill: Bill, steps: Mapping[int, str]) -> list[Rereads]:
    """Return, by step, the part of the direct bill that exists only because the agent fetched hidden text again.

    That is the whole request if its newest turn holds nothing else, and otherwise the tokens of the re-reads. `steps`
    has the index of each re-read, with the step that had hidden its text.
    """
    if not (steps and bill.direct_units):
        return []
    blocks = exchange.prompt.blocks
    pricing = exchange.context.pricing
    estimator = exchange.context.estimator
    newest = [block.index for block in exchange.prompt.newest_turn if block.in_chain]
    is_extra = bool(newest) and all(index in steps for index in newest)
    results: Counter[str] = Counter()
    tokens: Counter[str] = Counter()
    units = dict.fromkeys(sorted(steps.values()), 0.0)
    for (index, step), size in zip(steps.items(), estimator.blocks([blocks[at] for at in steps]), strict=True):
        if index in newest:
            results[step] += 1
            text = exchange.forms.blocks[index].text  # a recall's result is short as the client has it
            tokens[step] += estimator.text(text) if text else size
            units[step] += bill.direct_units / len(newest) if is_extra else size * pricing.write
        elif not is_extra:
            units[step] += size * pricing.read
    return [
        Rereads(step, results[step], tokens[step], round(cost, 1), _in_dollars(cost, bill))
        for step, cost in units.items()
        if cost
    ]


def _in_dollars(units: float, bill: Bill) -> float | None:
    if bill.direct_usd is None:
        return None
    return units * (bill.direct_usd / bill.direct_units)


def holdout_of(exchange: Exchange) -> Holdout | None:
    """Return what the holdout counts of a request. It goes by the client's own text, so both groups count alike."""
    if exchange.turn is None or not exchange.turn.group:
        return None
    newest = [block for block in exchange.prompt.newest_turn if not block.static]
    texts = (block.text.strip() for block in newest if block.kind is Kind.TEXT)
    has_words = any(not (text.startswith(REMINDER) and text.endswith(">")) for text in texts)
    is_typed = has_words and not any(block.kind is Kind.RESULT for block in newest)
    return Holdout(exchange.turn.group, exchange.turn.conversation.hex()[:16], is_typed, _repeated(exchange, newest))


def _repeated(exchange: Exchange, newest: list[Block]) -> int:
    """Return how many of the newest results consist mostly of lines that earlier results held."""
    blocks = exchange.prompt.blocks
    older = blocks[end_of_turn(-1, blocks) : len(blocks) - len(newest)]
    # The counts are changed in place, so they are taken out of the memo meanwhile.
    counted, seen = exchange.memo.kept.pop("result lines", ([], Counter()))
    unchanged = common_length(counted, older)
    for block in counted[unchanged:]:
        seen.subtract(_result_lines(block))
    for block in older[unchanged:]:
        seen.update(_result_lines(block))
    repeated = 0
    for block in newest:
        lines = _result_lines(block)
        if lines and len(block.text) >= LEAST_CHARS and sum(seen[line] > 0 for line in lines) >= MOSTLY * len(lines):
            repeated += 1
    exchange.memo.kept["result lines"] = (older, seen)
    return repeated


def _result_lines(block: Block) -> set[int]:
    if block.kind is not Kind.RESULT or block.for_program:
        return set()
    return set(keys_of(block.text))
