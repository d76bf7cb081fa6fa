"""Follows pointers by their words alone, in what the provider saw, as a model has to."""

import json
import re

_WHOLE = re.compile(r"\[pxcache: this result is identical to (?P<source>.+)\]")
_RUN = re.compile(
    r"\[pxcache: (?:the next \d+ lines|lines (?P<own>\d+)-\d+) are the same as "
    r"(?P<by>lines|those numbered) (?P<first>\d+)-(?P<last>\d+) in (?P<source>.+)\]"
)
_CALL = re.compile(r"the (?P<part>\w+) of the (?:(?P<back>\d+)\w\w )?previous (?P<name>\w+)\((?P<arguments>.*)\)")
_MESSAGE = re.compile(r'the (?:(?P<back>\d+)\w\w )?previous user message that starts "(?P<opening>.*)"')
_ARGUMENT = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\d+)')
_GUTTER = re.compile(r"( *\d+)(\t|: )")


def expanded(blocks):
    """The text of each result, with what its pointers name in their place."""
    return [_expand(block.text, blocks[:at]) for at, block in enumerate(blocks) if block.kind == "result"]


def _expand(text, before):
    if whole := _WHOLE.fullmatch(text):
        return _source(whole["source"], before)
    lines, source = [], None
    for line in text.split("\n"):
        if run := _RUN.fullmatch(line):
            source = source if run["source"] == "that same text" else _source(run["source"], before).split("\n")
        lines += _run(run, source, lines[-1]) if run else [line]
    return "\n".join(lines)


def _run(run, source, previous):
    first, last = int(run["first"]), int(run["last"])
    if run["by"] == "lines":
        lines = source[first - 1 : last]
    else:
        numbered = {int(gutter[1]): line[gutter.end() :] for line in source if (gutter := _GUTTER.match(line))}
        lines = [numbered[number] for number in range(first, last + 1)]
    if not run["own"]:
        return lines
    gutter = _GUTTER.match(previous)
    return [f"{number:>{len(gutter[1])}}{gutter[2]}{line}" for number, line in enumerate(lines, int(run["own"]))]


def _source(words, before):
    if message := _MESSAGE.fullmatch(words):
        typed = [block.text for block in before if block.kind == "text" and block.role == "user"]
        alike = [text for text in typed if text.lstrip().replace("\n", " ").startswith(message["opening"])]
        return alike[-int(message["back"] or 1)].partition("\n\n[pxcache: not from the user")[0]
    named = _CALL.fullmatch(words)
    wanted = {name: json.loads(value) for name, value in _ARGUMENT.findall(named["arguments"])}
    calls = {block.call_id: block.text.split(" ", 1) for block in before if block.kind == "call"}
    matching = [
        (block, arguments)
        for block in before
        if block.kind == "result"
        and calls[block.call_id][0] == named["name"]
        and wanted.items() <= (arguments := json.loads(calls[block.call_id][1])).items()
    ]
    result, arguments = matching[-int(named["back"] or 1)]
    return result.text if named["part"] == "result" else arguments[named["part"]]
