"""Cuts a long result in the way that suits its content, under a header that says what it was."""

from dataclasses import replace
from hashlib import sha256

from pxcache_core.agents.content import exit_status
from pxcache_core.agents.tools import Use
from pxcache_core.cutting.lines import cut_lines, split_lines
from pxcache_core.cutting.logs import without_routine
from pxcache_core.cutting.matches import excerpts
from pxcache_core.cutting.records import pruned, shortened_line
from pxcache_core.cutting.selection import Budget
from pxcache_core.prompt.blocks import SIGNATURE, Block
from pxcache_core.prompt.jsonio import Unreadable, as_text, parse, try_parse

_LEFT_OUT = SIGNATURE + ": the user's local proxy left part of this result out of view; the source is intact. {}]"
_ONLY_SPACING = SIGNATURE + ": the user's local proxy took the spacing out of this JSON; every value is here. {}]"
_ONLY_ROUTINE = SIGNATURE + ": the user's local proxy left routine lines out of this log; every other line is here. {}]"
_LEGEND = "In a gap's pattern, # is a number and * is any words."
_LEAST_GAIN = 500


def shortened_log(output: str, way_back: str) -> str | None:
    """Return a log without its routine lines, or None where that would gain too little.

    `way_back` is the sentence that tells the model how the whole result can be had.
    """
    return _if_shorter(f"{_ONLY_ROUTINE.format(way_back)}\n{without_routine(output)}", output)


def cut(output: str, block: Block, use: Use, budget: Budget, way_back: str) -> str | None:
    """Return `output` within about `budget.total` characters, or None where it should stay whole."""
    status = exit_status(block.status_text)
    facts = f"{len(block.text):,} characters, SHA-256 {sha256(block.text.encode()).hexdigest()}"
    subject = f"{use.label}, {'' if status is None else f'exit status {status}, '}{facts}. {way_back}".rstrip()
    if patterns := use.search_patterns:
        return _if_shorter(_cut_search(output, subject, budget, patterns), output)
    shortened = _cut_json if _is_json(output) else _cut_text
    return _if_shorter(shortened(output, subject, budget), output)


def _if_shorter(text: str, output: str) -> str | None:
    return text if len(text) + _LEAST_GAIN <= len(output) else None


def _is_json(output: str) -> bool:
    return output.lstrip("\ufeff \t\r\n").startswith(("{", "[", '"')) and try_parse(output) is not None


def _cut_json(output: str, subject: str, budget: Budget) -> str:
    try:
        document = parse(output.encode())
        kept = pruned(document.value, (budget.total - _LEAST_GAIN) * 2 // 3)
        header = _ONLY_SPACING.format(subject) if kept == document.value else _LEFT_OUT.format(f"{subject} {_LEGEND}")
        return document.encode({"pxcache": header, "result": kept}).decode()
    except Unreadable:  # JSON that cannot be written back exactly is left whole
        return output


def _cut_text(output: str, subject: str, budget: Budget) -> str:
    is_json_lines = all(_is_json(line) for line in split_lines(output)[0] if line.strip())
    spell_note = _as_record if is_json_lines else str
    lines = cut_lines(output, _beside_header(budget), shortened_line, spell_note)
    header = _LEFT_OUT.format(f"{subject} {_LEGEND}")
    return f"{spell_note(header)}\n{lines}"


def _cut_search(output: str, subject: str, budget: Budget, patterns: list[str]) -> str:
    """Cut the result of a search, keeping its matches before anything else, wherever they stand in their lines.

    The result stays whole if no match can be found in it, since any part may then be the match. So does JSON, which
    would not stay valid.
    """
    lines, ends = split_lines(output)
    found = {} if _is_json(output) else excerpts(lines, patterns)
    if not found:
        return output
    hits = sorted(found, key=lambda at: (found[at] == lines[at], at))  # a long line's match is the hardest to get again
    text = "".join(found.get(at, line) + ends[at] for at, line in enumerate(lines))
    if len(text) > budget.total:
        text = cut_lines(text, replace(_beside_header(budget), hits=hits), shortened_line)
    return f"{_LEFT_OUT.format(subject)}\n{text}"


def _beside_header(budget: Budget) -> Budget:
    return replace(budget, total=max(budget.total - _LEAST_GAIN, budget.total // 2))


def _as_record(note: str) -> str:
    return as_text({"pxcache": note})
