"""Thinking signatures, which cover a block's text and, on some models, all that precedes it."""

import hashlib
import json
import re
from collections.abc import Iterable

from pxcache_addon.demo.prompt import Block, Prompt, require

_UNBOUND_MODELS = re.compile(r"claude-(3|\w+-4|\w+-5(?![-.]\d\b))")
_ISSUER = "sim"


def sign(thinking: str, prompt: Prompt) -> str:
    """Sign the thinking that opens the reply to `prompt`."""
    history = _History(prompt.blocks)
    return ".".join((_ISSUER, _digest(thinking), history.fingerprint, history.last_thinking))


def verify(prompt: Prompt) -> None:
    """Raise Refusal for a bad signature. Models that do not bind thinking accept foreign ones."""
    binds = prompt.model.startswith("claude") and not _UNBOUND_MODELS.match(prompt.model)
    history = _History(())
    for block in prompt.blocks:
        if block.kind == "thinking":
            _verify_block(block, history, binds)
        history.add(block)


def _verify_block(block: Block, history: "_History", binds: bool) -> None:
    invalid = "Invalid `signature` in `thinking` block"
    match json.loads(block.identity)["signature"].split("."):
        case [issuer, text, fingerprint, last_thinking] if issuer == _ISSUER:
            require(text == _digest(block.text), invalid)
            # The oldest thinking may be left out, but none from the middle.
            in_place = fingerprint == history.fingerprint and history.last_thinking in ("", last_thinking)
            require(in_place or not binds, f"{invalid}. The block is bound to a different conversation.")
        case _:
            require(not binds, invalid)


class _History:
    def __init__(self, blocks: Iterable[Block]) -> None:
        self.fingerprint = ""
        self.last_thinking = ""
        for block in blocks:
            self.add(block)

    def add(self, block: Block) -> None:
        if block.kind == "thinking":
            self.last_thinking = _digest(block.identity)
        else:
            self.fingerprint = _digest(self.fingerprint, block.role, block.identity)


def _digest(*parts: str) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
