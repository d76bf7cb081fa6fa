"""Gathers what the page shows of one request: its breaks, its signatures and its changed blocks."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from pxcache_addon.reporting.inspection import inspection
from pxcache_addon.reporting.summary import blamed_break
from pxcache_addon.web.highlight import Highlighted, highlight, highlight_excerpt
from pxcache_addon.web.prompts import Prompts
from pxcache_addon.web.recent_texts import Edit, TextChange
from pxcache_core.diagnostics.details import Detail
from pxcache_core.diagnostics.diff import Break, Excerpt, Match, Pair, signature
from pxcache_core.diagnostics.event import Event, LayerReport, Relation

_SHORTEST_FOLD = 3


class ShownBreak(NamedTuple):
    """A place where the client's request differs from its last one, with the text around it if that is known."""

    place: Break
    text: Highlighted | None = None
    is_inside: bool = False  # the text starts within its block


class SignatureRow(NamedTuple):
    """A row of the table that compares two requests: one pair, or a folded run of identical pairs."""

    pairs: list[Pair]
    is_blamed: bool
    is_first_change: bool


class ChangedBlock(NamedTuple):
    edit: Edit
    layer: LayerReport | None  # of the first block that it replaces
    change: TextChange | None  # None once it has left memory
    is_new: bool  # the request before did not have it


class RequestCard(NamedTuple):
    event: Event
    is_private: bool  # it is another tenant's
    blamed: ShownBreak | None  # the change that cost the money
    harmless: ShownBreak | None  # the first change, if that is not the one to blame
    rows: list[SignatureRow]
    changes: list[ChangedBlock] | None  # None if they are not in this proxy's memory
    opened: ChangedBlock | None
    sides: Highlighted | None  # of the opened change
    report: str


def request_card(prompts: Prompts, event: Event, earlier: Event | None, wanted_change: str) -> RequestCard:
    """Return the card of a request. `earlier` is the one that it was compared with.

    Both events have all their layers, if the viewer may read them and the history has them.
    """
    detail = prompts.detail(event)
    blamed, harmless = _breaks(event, detail)
    changes = _changed_blocks(prompts, event, earlier)
    opened = None
    sides = None
    if changes:
        opened = next((one for one in changes if one.edit.key.hex() == wanted_change), changes[0])
        if opened.change:
            sides = highlight(opened.change.before, opened.change.after)
    return RequestCard(
        event=event,
        is_private=not prompts.viewer.may_read(event.tenant),
        blamed=blamed,
        harmless=harmless,
        rows=_signature_rows(event, _pairs(event, earlier)),
        changes=changes,
        opened=opened,
        sides=sides,
        report=inspection(event, detail),
    )


def _breaks(event: Event, detail: Detail) -> tuple[ShownBreak | None, ShownBreak | None]:
    """Return the break that is blamed for the request's miss, and its first break if that is another."""
    blamed = blamed_break(event)
    first = _shown_break(event.divergence, detail.excerpt)
    if first and first.place == blamed:
        return first, None
    return _shown_break(blamed, detail.miss_excerpt), first


def _shown_break(place: Break | None, excerpt: Excerpt | None) -> ShownBreak | None:
    if place is None:
        return None
    if excerpt is None:
        return ShownBreak(place)
    return ShownBreak(place, highlight_excerpt(excerpt), is_inside=(place.offset or 0) > len(excerpt.before))


def _pairs(event: Event, earlier: Event | None) -> list[Pair]:
    """Pair the layers of a request with those of the earlier one. There are no pairs if either's layers are gone."""
    earlier_layers = earlier.layers if earlier else []
    if event.relation is Relation.CONTINUES:
        # The provider holds the earlier messages, so only the tools and system blocks that both sent can be paired.
        resent = {layer.section for layer in event.layers} & {layer.section for layer in earlier_layers}
        own = [layer for layer in event.layers if layer.section in resent or layer.section == "messages"]
        return signature([layer for layer in earlier_layers if layer.section in resent - {"messages"}], own)
    if not event.layers or (event.compared_with and not earlier_layers):
        return []
    return signature(earlier_layers, event.layers)


def _signature_rows(event: Event, pairs: Sequence[Pair]) -> list[SignatureRow]:
    blamed = blamed_break(event)

    def row_kind(pair: Pair) -> tuple[str, Match, bool, bool]:
        return pair.section, pair.match, pair.holds(blamed), pair.holds(event.divergence)

    rows = []
    for (_, match, is_blamed, is_first_change), group in groupby(pairs, key=row_kind):
        run = list(group)
        if match is Match.IDENTICAL and len(run) >= _SHORTEST_FOLD:
            rows.append(SignatureRow(run, is_blamed, is_first_change))
        else:
            rows += [SignatureRow([pair], is_blamed, is_first_change) for pair in run]
    return rows


def _changed_blocks(prompts: Prompts, event: Event, earlier: Event | None) -> list[ChangedBlock] | None:
    """Return what pxcache changed in a request: new changes first, and otherwise the latest in the prompt first."""
    edits = prompts.edits(event)
    if edits is None:
        return None
    earlier_edits = prompts.edits(earlier) if earlier else None
    can_tell_new = earlier_edits is not None or not event.compared_with
    old_keys = {edit.key for edit in earlier_edits or ()}
    layers: dict[tuple[str, int | None], LayerReport] = {}
    for layer in event.layers:
        layers.setdefault((layer.sha256, None), layer)  # for a block that is in no message
        layers[layer.sha256, layer.index] = layer
    changes = [
        ChangedBlock(
            edit,
            layer=layers.get((edit.sha256, edit.message)) or layers.get((edit.sha256, None)),
            change=prompts.change(event.tenant, edit.key),
            is_new=can_tell_new and edit.key not in old_keys,
        )
        for edit in reversed(edits)
    ]
    return sorted(changes, key=lambda one: not one.is_new)
