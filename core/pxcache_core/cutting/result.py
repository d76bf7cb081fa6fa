"""Cuts a long result in the way that suits its content, under a header that says what it was."""

from dataclasses import replace
from hashlib import sha256

from pxcache_core.agents.content import exit_status
from pxcache_core.agents.tools import Use
from pxcache_core.cutting.lines import cut_lines, split_lines
from pxcache_core.cutting.records import pruned, shortened_line
from pxcache_core.cutting.selection import Budget
from pxcache_core.prompt.blocks import SIGNATURE, Block
from pxcache_core.prompt.jsonio import Unreadable, as_text, parse, try_parse

_LEFT_OUT = SIGNATURE + ": the user's local proxy left part of this result out of view; the source is intact. {}]"
_ONLY_SPACING = SIGNATURE + ": the user's local proxy took the spacing out of this JSON; every value is here. {}]"
_LEAST_GAIN = 500


def cut(output: str, block: Block, use: Use, budget: Budget) -> str | None:
    """Return `output` within about `budget.total` characters, or None where that would gain too little."""
    status = exit_status(block.status_text)
    facts = f"{len(block.text):,} characters, SHA-256 {sha256(block.text.encode()).hexdigest()}"
    subject = f"{use.label}, {'' if status is None else f'exit status {status}, '}{facts}"
    shortened = _cut_json if _is_json(output) else _cut_text
    text = shortened(output, subject, budget)
    return text if len(text) + _LEAST_GAIN <= len(output) else None


def _is_json(output: str) -> bool:
    return output.lstrip("\ufeff \t\r\n").startswith(("{", "[", '"')) and try_parse(output) is not None


def _cut_json(output: str, subject: str, budget: Budget) -> str:
    try:
        document = parse(output.encode())
        kept = pruned(document.value, (budget.total - _LEAST_GAIN) * 2 // 3)
        header = (_ONLY_SPACING if kept == document.value else _LEFT_OUT).format(subject)
        return document.encode({"pxcache": header, "result": kept}).decode()
    except Unreadable:  # JSON that cannot be written back exactly is left whole
        return output


def _cut_text(output: str, subject: str, budget: Budget) -> str:
    is_json_lines = all(_is_json(line) for line in split_lines(output)[0] if line.strip())
    spell_note = _as_record if is_json_lines else str
    room = replace(budget, total=max(budget.total - _LEAST_GAIN, budget.total // 2))
    return f"{spell_note(_LEFT_OUT.format(subject))}\n{cut_lines(output, room, shortened_line, spell_note)}"


def _as_record(note: str) -> str:
    return as_text({"pxcache": note})
