"""The ids of hidden text, and the sentence in each note that tells the model how it can get that text back."""

from hashlib import sha256

from pxcache_core.agents.commands import RECALL
from pxcache_core.agents.tools import Use
from pxcache_core.prompt.blocks import Block

ID_CHARS = 12


def recovery_id(text: str) -> str:
    """Return the id of a text. It comes from the text alone, so the text can be found again without any record."""
    return sha256(text.encode()).hexdigest()[:ID_CHARS]


def block_id(block: Block) -> str:
    """Return the id of a block's text together with its images."""
    if block.images:
        return block.digest.hex()[:ID_CHARS]
    return recovery_id(block.text)


def way_back(ident: str, what: str, use: Use | None = None, *, has_shell: bool) -> str:
    """Return the sentence that says how the model can get `what`, or "" if there is no way that is known to be safe."""
    if has_shell:
        return f"The proxy answers the shell command `echo {RECALL} {ident}` with {what}."
    if use and use.harmless:
        return "The call has no side effects, and can be repeated."
    return ""
