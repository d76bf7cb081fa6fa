"""Gives a request's cache markers the longer lifetime that was chosen for its conversation."""

from dataclasses import dataclass

from msgspec import structs

from pxcache_core.prompt.blocks import Marker
from pxcache_core.steps.options import Options, described
from pxcache_core.steps.step import Context, Outgoing, Step


@dataclass(frozen=True)
class LifetimeOptions(Options):
    heading = "The cache"

    long_lifetime: bool = described(
        True,
        "With planned renewals, write 1-hour entries where your waits make that cheaper.",
        observe=False,
        balanced=False,  # every epoch would pay the hour's surcharge again
    )


def run(outgoing: Outgoing, options: LifetimeOptions, context: Context) -> Outgoing:
    """Lengthen every shorter marker, since the provider refuses one that outlives an earlier one."""
    if not context.lifetime or any(block.inner_markers for block in outgoing.blocks):  # those cannot be lengthened
        return outgoing
    rules = context.model.cache

    def lengthened(marker: Marker) -> Marker:
        is_shorter = rules.seconds(marker.lifetime) < rules.seconds(context.lifetime)
        return Marker(marker.field, marker.value | {"ttl": context.lifetime}) if is_shorter else marker

    blocks = [block.marked(lengthened(block.marker)) if block.marker else block for block in outgoing.blocks]
    fields, marker = outgoing.fields, context.prompt.marker
    if marker and lengthened(marker) is not marker:
        fields = fields | {marker.field: lengthened(marker).value}
    is_same = fields is outgoing.fields and blocks == outgoing.blocks
    return outgoing if is_same else structs.replace(outgoing, blocks=blocks, fields=fields)


STEP = Step("long_lifetime", LifetimeOptions, run)
