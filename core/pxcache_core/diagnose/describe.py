"""The parts of an event that say what pxcache did to a request."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import takewhile

from pxcache_core.cache.model import Shape
from pxcache_core.content import Bucket
from pxcache_core.diagnose.event import EpochReport, Event, LayerReport, Pages, Prefixes, Removed
from pxcache_core.layers import Layer, label, static_length
from pxcache_core.ledger.records import Drawing, Epoch, Form, HeadPart
from pxcache_core.pipeline.prepare import Exchange
from pxcache_core.prompt import SIGNATURE, Block, Image
from pxcache_core.settings import Step
from pxcache_core.steps.imaging import recovery_id

_NEVER_EDITED = Form(reason="never edited")
_COLLAPSED = Form((Step.COLLAPSE,))
_COMPACTED = Form((Step.COMPACT_INPUT,))
_NEARLY_FULL = 0.9


def describe(event: Event, exchange: Exchange, own: Sequence[Layer]) -> None:
    """`own` are the layers of the client's request."""
    draft, job = exchange.rewrite.draft, exchange.job
    event.steps = sorted(draft.steps)
    event.layers = list(_layers(exchange, own))
    event.no_epoch = draft.no_epoch
    event.removed_in_conversation = _removed(draft.forms.epochs)
    if draft.new_epoch:
        epoch = draft.forms.epochs[-1]
        why = "" if epoch.chunks else "no closed run of old rounds pays" if job.settings.collapse else "switched off"
        event.epoch = EpochReport(epoch.trigger, _removed([epoch]), tuple(c.digest.hex() for c in epoch.chunks), why)
    pages = [image for block in exchange.rewrite.blocks for image in block.images if image.size]
    event.pages = _pages(pages) if pages else None
    chars, tokens = dict.fromkeys(Bucket, 0), dict.fromkeys(Bucket, 0)
    for block, (base_tokens, bucket) in zip(job.prompt.blocks, job.estimator.measure(job.prompt.blocks), strict=True):
        chars[bucket] += len(block.text)
        tokens[bucket] += base_tokens
    event.chars_by_bucket = {bucket.value: size for bucket, size in chars.items() if size}
    event.chars_per_token = {
        b.value: round(chars[b] / tokens[b] / scale, 2) for b, scale in job.estimator.scales.items() if tokens[b]
    }
    event.warnings = list(_warnings(exchange, own))


def prefixes(shape: Shape, blocks: Sequence[Block], size: int) -> Prefixes:
    static, full = shape.prefixes[static_length(shape.layers)], shape.prefixes[-1]
    return Prefixes(static.hex(), full.hex(), sum(len(block.text) for block in blocks), size)


def _layers(exchange: Exchange, own: Sequence[Layer]) -> Iterator[LayerReport]:
    blocks, seen = exchange.job.prompt.blocks, exchange.rewrite.seen
    sent = {block.index: block for block in exchange.rewrite.blocks if block.node is not None}
    newest = own[-1].turn if own else 0
    head_forms = _head_forms(exchange)
    for layer in own:
        index, out = layer.origin, sent.get(layer.origin)
        if index in seen.collapsed:
            chunk = seen.chunks.get(index)
            form = Form(_COLLAPSED.steps, drawing=chunk[1].drawing) if chunk else _COLLAPSED
        else:
            form = _COMPACTED if index in seen.inputs else seen.forms.get(index) or head_forms.get(index, _NEVER_EDITED)
        stability = "static" if layer.turn < 0 else "dynamic" if layer.turn == newest else "history"
        drawing = form.drawing
        yield LayerReport(
            layer.section,
            layer.index,
            layer.role,
            layer.kind,
            stability,
            layer.digest.hex(),
            layer.chars,
            len(out.text) if out else 0,
            layer.name,
            form.steps,
            form.reason,
            drawing.id if drawing else recovery_id(blocks[index].text) if Step.BUDGET in form.steps else "",
            drawing.gate if drawing else form.gate,
            _pages(drawing.pages, drawing) if drawing else None,
        )


def _head_forms(exchange: Exchange) -> dict[int, Form]:
    """A form to report for each static block. A part's drawing is reported once, on the first block that it changed."""
    head, prompt = exchange.rewrite.draft.forms.head, exchange.job.prompt
    sent = {block.index: block.text for block in exchange.rewrite.blocks if block.static and block.node is not None}
    forms = {}
    for part, blocks in ((head.tools, prompt.tools), (head.system, prompt.system)) if head else ():
        drawing = part.drawing
        for at, block in enumerate(blocks):
            if sent.get(block.index) == block.text:
                forms[block.index] = Form(reason="as first seen", gate=part.gate if at == 0 else None)
            else:
                steps = _head_steps(part, at, block)
                forms[block.index] = Form(steps, drawing=drawing if Step.IMAGE in steps else None)
                drawing = None if Step.IMAGE in steps else drawing
    return forms


def _head_steps(part: HeadPart, at: int, block: Block) -> tuple[Step, ...]:
    text = (part.text or part.seen)[at]
    done = {
        Step.REPAIR: part.seen[at] != block.text,
        Step.MOVE_ENVIRONMENT: text != part.seen[at],
        Step.IMAGE: part.drawing is not None and part.stubs[at] != text,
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
        )
    return Removed(**totals)


def _warnings(exchange: Exchange, own: Sequence[Layer]) -> Iterator[str]:
    job = exchange.job
    newest = takewhile(lambda block: block.turn == job.prompt.blocks[-1].turn, reversed(job.prompt.blocks))
    for name in sorted({block.call.name for block in newest if block.call and _holds_marker(block.call.source)}):
        yield f"the model copied a pxcache marker into a call of {label(name)}: check what it wrote"
    if exchange.changed and sum(layer.tokens for layer in own) > _NEARLY_FULL * job.model.window:
        yield "the client's own history nearly fills the context window, and would not fit for long without pxcache"


def _holds_marker(text: str) -> bool:
    return SIGNATURE in text or "_REF sha=" in text
