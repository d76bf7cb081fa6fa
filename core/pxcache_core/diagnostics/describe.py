"""The parts of an event that say what pxcache did to a request."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from msgspec import structs

from pxcache_core.agents.content import Bucket
from pxcache_core.costs.cache import Shape
from pxcache_core.diagnostics.event import EpochReport, Event, LayerReport, Pages, Prefixes, Removed
from pxcache_core.pipeline.exchange import Exchange
from pxcache_core.prompt.blocks import SIGNATURE, Block, Image
from pxcache_core.prompt.layers import BlockFingerprint, label, layers_of, static_length
from pxcache_core.steps import collapse, compact_inputs, drop_thinking, move_environment, repair
from pxcache_core.steps.way_back import recovery_id
from pxcache_core.store.records import IMAGE, Drawing, Epoch, Form, HeadPart

_NEVER_EDITED = Form(reason="never edited")
_COLLAPSED = Form((collapse.STEP.name,))
_COMPACTED = Form((compact_inputs.STEP.name,))
_DROPPED = Form((drop_thinking.STEP.name,))
_NEARLY_FULL = 0.9


def describe(event: Event, exchange: Exchange, own: Sequence[BlockFingerprint]) -> None:
    """Fill in what pxcache did to a request whose client sent the layers `own`."""
    changes = exchange.changes
    event.steps, event.no_epoch = sorted(changes.steps), changes.no_epoch
    event.layers = _layers(exchange, own)
    event.removed_in_conversation = _removed(exchange.forms.epochs)
    if epoch := changes.epoch:
        why = "no closed run of old rounds pays" if exchange.settings.is_on(collapse.STEP) else "switched off"
        chunks = tuple(chunk.digest.hex() for chunk in epoch.chunks)
        event.epoch = EpochReport(epoch.trigger, _removed([epoch]), chunks, "" if chunks else why)
    pages = [image for block in exchange.blocks if block.images for image in block.images if image.size]
    event.pages = _pages(pages) if pages else None
    event.warnings = list(_copied_markers(exchange))


def describe_sizes(event: Event, exchange: Exchange, own: Sequence[BlockFingerprint], tokens: int) -> None:
    """Fill in what depends on the model's calibration, by which the layers `own` come to `tokens`."""
    estimator, chars, base = exchange.context.estimator, Counter[str](), Counter[str]()
    hidden = [structs.replace(block, hidden=False) for block in exchange.prompt.static if block.hidden]
    for layer in (*own, *layers_of(hidden, estimator.measure)):
        chars[layer.bucket] += layer.chars
        base[layer.bucket] += layer.text_tokens
    event.chars_by_bucket = {bucket.value: chars[bucket] for bucket in Bucket if chars[bucket]}
    event.chars_per_token = {
        b.value: round(chars[b] / base[b] / by, 2) for b, by in estimator.scales.items() if base[b] and chars[b]
    }
    if exchange.changed and tokens > _NEARLY_FULL * exchange.model.window:
        event.warnings.append(
            "the client's own history nearly fills the context window, and would not fit for long without pxcache"
        )


def prefixes(shape: Shape, blocks: Sequence[Block], size: int) -> Prefixes:
    static, full = shape.prefixes[static_length(shape.layers)], shape.prefixes[-1]
    return Prefixes(static.hex(), full.hex(), sum([len(block.text) for block in blocks]), size)


def _layers(exchange: Exchange, own: Sequence[BlockFingerprint]) -> list[LayerReport]:
    blocks, applied = exchange.prompt.blocks, exchange.applied
    sent = {block.index: block for block in exchange.blocks if block.node is not None}
    newest, head_forms = own[-1].turn if own else 0, _head_forms(exchange, sent)

    def report(layer: BlockFingerprint, _: LayerReport | None = None) -> LayerReport:
        index, out = layer.origin, sent.get(layer.origin)
        form = applied.forms.get(index) or head_forms.get(index, _NEVER_EDITED)
        if index in applied.collapsed:
            form = (
                Form(_COLLAPSED.steps, drawing=chunk[1].drawing) if (chunk := applied.chunks.get(index)) else _COLLAPSED
            )
        elif index in applied.inputs:
            form = _COMPACTED
        elif applied.drops(blocks[index]):
            form = _DROPPED
        stability = "static" if layer.turn < 0 else "dynamic" if layer.turn == newest else "history"
        drawing = form.drawing
        return LayerReport(
            *(layer.section, layer.index, layer.role, layer.kind, stability, layer.digest.hex(), layer.chars),
            sent_chars=len(out.text) if out else 0,
            name=layer.name,
            steps=form.steps,
            reason=form.reason,
            id=drawing.id if drawing else recovery_id(blocks[index].text) if form.is_cut else "",
            gate=drawing.gate if drawing else form.gate,
            pages=_pages(drawing.pages, drawing) if drawing else None,
        )

    first = static_length(own)
    last = bisect_left(own, newest, first, key=attrgetter("turn"))
    given = len(exchange.forms.epochs), len(applied.collapsed), applied.capabilities, exchange.role
    history = exchange.memo.map("reports", own[first:last], report, given)
    return [*map(report, own[:first]), *history, *map(report, own[last:])]


def _head_forms(exchange: Exchange, sent: dict[int, Block]) -> dict[int, Form]:
    """Return a form to report for each static block. A drawing is reported on the first block that it changed."""
    head, prompt = exchange.forms.head, exchange.prompt
    forms = {}
    for part, blocks in ((head.tools, prompt.tools), (head.system, prompt.system)) if head else ():
        drawing = part.drawing
        for at, block in enumerate(blocks):
            if sent[block.index].text == block.text:
                forms[block.index] = Form(reason="as first seen", gate=part.gate if at == 0 else None)
            else:
                steps = _head_steps(part, at, block)
                forms[block.index] = Form(steps, drawing=drawing if IMAGE in steps else None)
                drawing = None if IMAGE in steps else drawing
    return forms


def _head_steps(part: HeadPart, at: int, block: Block) -> tuple[str, ...]:
    text = (part.text or part.seen)[at]
    done = {
        repair.STEP.name: part.seen[at] != block.text,
        move_environment.STEP.name: text != part.seen[at],
        IMAGE: part.drawing is not None and part.stubs[at] != text,
    }
    return tuple(step for step, applies in done.items() if applies)


def _pages(pages: Sequence[Image], drawing: Drawing | None = None) -> Pages:
    pixels = sum(page.size[0] * page.size[1] for page in pages if page.size)
    size = sum(len(page.data) for page in pages) * 3 // 4
    return Pages(len(pages), pixels, size, drawing.missing if drawing else {}, drawing.terse_removed if drawing else 0)


def _removed(epochs: Iterable[Epoch]) -> Removed:
    totals: Counter[str] = Counter()
    for epoch in epochs:
        totals.update(
            results_masked=epoch.results_masked,
            images_masked=epoch.images_masked,
            inputs_masked=len(epoch.inputs),
            results_imaged=sum(form.drawing is not None for form in epoch.forms.values()),
            turns_collapsed=sum(chunk.turns for chunk in epoch.chunks),
            chars_collapsed=sum(chunk.drawing.gate.chars for chunk in epoch.chunks),
            pages_collapsed=sum(len(chunk.drawing.pages) for chunk in epoch.chunks),
            tokens_saved=epoch.tokens_saved,
            thinking_dropped=epoch.thinking_dropped,
        )
    return Removed(**totals)


def _copied_markers(exchange: Exchange) -> Iterator[str]:
    newest = exchange.prompt.newest_turn
    for name in sorted({block.call.name for block in newest if block.call and _holds_marker(block.call.source)}):
        yield f"the model copied a pxcache marker into a call of {label(name)}: check what it wrote"


def _holds_marker(text: str) -> bool:
    return SIGNATURE in text or "_REF sha=" in text
