"""Checks the resends that pxcache asked of a WebSocket client, by what the client sent and the provider saw."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from typing import Any


def faults(notes: Sequence[dict[str, Any]], exchanges: Sequence[Any], *, allowed: bool, due: bool) -> Iterator[str]:
    """Yield what is wrong with the resends. `notes` are the recorder's, in order."""
    seen = {hashlib.sha256(exchange.raw).hexdigest(): exchange for exchange in exchanges}
    withheld = [at for at, note in enumerate(notes) if note["withheld"]]
    if (withheld and not allowed) or (due and not withheld):
        yield f"{len(withheld)} resends were asked for"
    if any(exchange.format and not exchange.headers.get("upgrade") for exchange in exchanges):
        yield "the client fell back to HTTP"
    for at in withheld:
        delta = json.loads(notes[at]["came"])
        again = [note for note in notes[at + 1 :] if _ends_with(json.loads(note["came"]), delta["input"])]
        earlier = next(each for each in exchanges if each.response.get("id") == delta["previous_response_id"])
        if len(again) != 1 or (resent := seen.get(again[0]["left"])) is None:
            yield f"the items of withheld frame {at + 1} did not reach the provider once"
        elif resent.blocks[: len(earlier.blocks)] == earlier.blocks:
            yield f"the resend for frame {at + 1} changed no old turn"


def _ends_with(frame: dict[str, Any], items: list[Any]) -> bool:
    return bool(frame.get("input", [])[-len(items) :] == items)
