"""One request in full, as plain text: its bill, its miss, its layers and what each step did."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import structs

from pxcache_addon.reporting.plain_text import Row, excerpt_rows, filled, page, section
from pxcache_addon.reporting.quota import describe_quota
from pxcache_addon.reporting.summary import (
    HASH_CHARS,
    blamed_break,
    counted,
    dollars,
    ending,
    kind_of,
    main_break,
    moment,
    percent,
    place,
    rereads,
    role_of,
    size,
)
from pxcache_core.diagnostics.diagnoser import Detail
from pxcache_core.diagnostics.event import Event, LayerReport, Pages, Prefixes, Removed

_SHORTEST_FOLD = 4
_LAYER_HEADINGS = ("", "place", "role", "stability", "sha256", "chars", "sent", "pxcache")
_DIRECT_BASES = {"counted": "counted by the provider", "unchanged": "the same request was sent"}
_EPOCH_TRIGGERS = {"cold": "the cache was cold", "pays": "it is expected to pay", "window": "the window is nearly full"}


def inspection(event: Event, detail: Detail | None = None, *, every_layer: bool = False) -> str:
    """Format an event. `detail` adds prompt text, and `every_layer` unfolds untouched layers."""
    return page(
        section(f"Request {event.id}", _request(event)),
        section("Warnings", [(warning,) for warning in event.warnings]),
        _miss(event, detail),
        section("Input bill", _bill(event), right=(1, 2)),
        section("Output", _output(event)),
        section("Passes", _passes(event), right=(1, 2, 3)),
        section("Cache", _cache(event, detail)),
        section("Environment", filled(**structs.asdict(detail.environment)) if detail else []),
        section("What pxcache did", _work(event)),
        section("Prefixes", _prefixes(event), right=(3, 4)),
        section("Layers", _layers(event, every_layer), right=(5, 6)),
        section("Imaging gate", _gates(event.layers), right=(1, 2, 3, 4)),
    )


def _request(event: Event) -> list[Row]:
    return filled(
        time=moment(event.time),
        model=event.model,
        host=f"{event.host} ({event.format})" if event.format else event.host,
        profile=event.profile,
        tenant=event.tenant,
        tags=", ".join(f"{name}={value}" for name, value in event.tags.items()),
        kind=kind_of(event),
        conversation=event.conversation,
        outcome=(ending(event) or "ok") + (f", stopped by {event.stop}" if event.stop else ""),
        passed_on_unread=event.skipped,
        tiers=", ".join(event.usage.tiers),
        quota=describe_quota(event.quota, event.time),
    )


def _miss(event: Event, detail: Detail | None) -> str:
    if (miss := event.miss) is None:
        return ""
    money = "price unknown" if miss.lost_usd is None else dollars(miss.lost_usd)
    rows = filled(
        detail=miss.detail,
        at=place(miss.place) + " of the request as sent" * (not blamed_break(event)) if miss.place else "",
        lost=f"{miss.lost_tokens:,} tokens, {money} ({miss.basis})",
        the_provider_says=event.provider_diagnosis,
        advice=miss.advice,
    )
    return section(f"Miss: {miss.cause}", rows + excerpt_rows(detail.miss_excerpt if detail else None, "was", "now"))


def _bill(event: Event) -> list[Row]:
    if (bill := event.bill) is None:
        return []
    direct = "no request without pxcache" if not bill.direct_tokens else _DIRECT_BASES.get(bill.direct_basis)
    is_loss = bill.billed_units > bill.direct_units
    return [
        ("billed", f"{bill.billed_tokens:,} tokens", dollars(bill.billed_usd), bill.billed_basis),
        ("direct", f"{bill.direct_tokens:,} tokens", dollars(bill.direct_usd), direct or bill.direct_basis),
        ("saved", f"{bill.saved_tokens:,} tokens", dollars(bill.saved_usd), "a loss" * is_loss),
    ]


def _output(event: Event) -> list[Row]:
    bill, output = event.bill, event.usage.output
    return [] if bill is None or output is None else [("billed", f"{output:,} tokens", dollars(bill.output_usd))]


def _passes(event: Event) -> list[Row]:
    return [
        (one.kind, f"{one.input or 0:,} in", f"{one.read or 0:,} read", f"{one.output or 0:,} out", one.model)
        for one in event.usage.passes
    ]


def _cache(event: Event, detail: Detail | None) -> list[Row]:
    usage = event.usage
    counts = {"read": usage.read, "written": usage.written, "fresh": usage.fresh}
    split = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count is not None)
    aside = ", which is not the cause of the miss" if event.miss and blamed_break(event) != event.divergence else ""
    rows = filled(
        hit_rate=f"{percent(event.hit_rate)}{f' ({split})' if split else ''}" if event.bill else "",
        relation=f"{event.relation} (against {event.compared_with})" if event.compared_with else event.relation or "",
        static_prefix={True: "held", False: "changed", None: ""}[event.static_prefix_held],
        changed_tags=", ".join(event.changed_tags),
        unknown_tags=", ".join(event.unknown_tags),
        expires=moment(event.cache_expires) if event.cache_expires else "",
        the_provider_says="" if event.miss else event.provider_diagnosis,
        diverges_at=place(event.divergence) + aside if event.divergence else "",
    )
    return rows + excerpt_rows(detail.excerpt if detail else None, "was", "now")


def _work(event: Event) -> list[Row]:
    if not event.layers:
        return []
    epoch = event.epoch
    return filled(
        new_steps=", ".join(event.steps) or "none",
        charged=rereads(event),
        pages=_pages(event.pages) if event.pages else "",
        epoch=f"begun because {_EPOCH_TRIGGERS.get(epoch.trigger, epoch.trigger)}" if epoch else "",
        no_epoch="" if epoch else event.no_epoch,
        this_epoch=_removed(epoch.removed) if epoch else "",
        chunks=" ".join(chunk[:HASH_CHARS] for chunk in epoch.chunks) if epoch else "",
        no_collapse=epoch.no_collapse if epoch else "",
        all_epochs=_removed(event.removed_in_conversation),
    )


def _removed(removed: Removed) -> str:
    counts = (
        (removed.results_masked, "result", "masked"),
        (removed.images_masked, "image", "masked"),
        (removed.inputs_masked, "input", "masked"),
        (removed.results_imaged, "result", "imaged"),
        (removed.turns_collapsed, "turn", "collapsed"),
        (removed.chars_collapsed, "char", "collapsed"),
        (removed.pages_collapsed, "page", "collapsed"),
        (removed.thinking_dropped, "thinking block", "dropped"),
        (removed.tokens_saved, "token", "saved"),
    )
    return ", ".join(f"{counted(count, noun)} {fate}" for count, noun, fate in counts if count)


def _pages(pages: Pages) -> str:
    parts = [counted(pages.count, "page"), size(pages.bytes)]
    parts += [f"no glyph for {' '.join(pages.missing_glyphs)}"] * bool(pages.missing_glyphs)
    parts += [f"{pages.terse_removed:,} chars of filler dropped"] * bool(pages.terse_removed)
    return ", ".join(parts)


def _prefixes(event: Event) -> list[Row]:
    def row(name: str, of: Prefixes) -> Row:
        return name, of.static_sha256[:HASH_CHARS], of.full_sha256[:HASH_CHARS], f"{of.chars:,}", f"{of.bytes:,}"

    if event.client is None or event.sent is None:
        return []
    return [("", "static", "full", "chars", "bytes"), row("client", event.client), row("sent", event.sent)]


def _layers(event: Event, every_layer: bool) -> Iterator[Row]:
    found = main_break(event)

    def is_break(layer: LayerReport) -> bool:
        return found is not None and (layer.section, layer.index) == (found.section, found.index)

    def fold(layer: LayerReport) -> str:
        """Return the key by which neighbouring layers share a row, or "" for a row of its own."""
        stands_out = every_layer or layer.steps or layer.stability == "dynamic" or is_break(layer)
        return "" if stands_out else layer.section

    if event.layers:
        yield _LAYER_HEADINGS
    for foldable, group in groupby(event.layers, key=fold):
        run = list(group)
        if foldable and len(run) >= _SHORTEST_FOLD:
            yield _folded(run)
        else:
            yield from ((">" * is_break(layer), *_layer(layer)) for layer in run)


def _layer(layer: LayerReport) -> Row:
    done = ", ".join(layer.steps) or layer.reason
    extras = [_pages(layer.pages)] if layer.pages else []
    extras += [f"id {layer.id}"] * bool(layer.id)
    role = role_of("tool" if layer.kind == "result" else layer.role, layer.name)
    return (
        *(_where(layer), role, layer.stability, layer.sha256[:HASH_CHARS]),
        *(f"{layer.chars:,}", f"{layer.sent_chars:,}", f"{done} ({', '.join(extras)})" if extras else done),
    )


def _folded(run: Sequence[LayerReport]) -> Row:
    first, last = run[0], run[-1]
    chars, sent = sum(layer.chars for layer in run), sum(layer.sent_chars for layer in run)
    where = _where(first) if first.index == last.index else f"{first.section}[{first.index}-{last.index}]"
    return "", where, f"({len(run)} layers)", first.stability, "", f"{chars:,}", f"{sent:,}", "as they came"


def _gates(layers: Sequence[LayerReport]) -> list[Row]:
    rows: list[Row] = [
        (
            _where(layer),
            *(f"{n:,}" for n in (gate.chars, gate.text_tokens, gate.image_tokens, gate.turns)),
            gate.verdict,
        )
        for layer in layers
        if (gate := layer.gate) and gate.text_tokens
    ]
    return [("place", "chars", "tokens as text", "as pages", "further turns", "verdict"), *rows] if rows else []


def _where(layer: LayerReport) -> str:
    return f"{layer.section}[{layer.index}]"
