"""Follows pointers by their words alone, in what the provider saw, as a model has to."""

import json
import re

_WHOLE = re.compile(r"\[pxcache: this result is identical to (?P<source>.+)\]")
_RUN = re.compile(
    r"\[pxcache: (?:the next (?P<count>\d+) lines|lines (?P<own>\d+)-(?P<end>\d+)) are the same as "
    r"(?:(?P<by>lines|those numbered) (?P<first>\d+)-(?P<last>\d+)|those that follow the line above) "
    r"in (?P<source>.+)\]"
)
_CALL = re.compile(r"the (?P<part>\w+) of the (?:(?P<back>\d+)\w\w )?previous (?P<name>\w+)\((?P<arguments>.*)\)")
_MESSAGE = re.compile(r'the (?:(?P<back>\d+)\w\w )?previous user message that starts "(?P<opening>.*)"')
_ARGUMENT = re.compile(r'(\w+)=("(?:[^"\\]|\\.)*"|\d+)')
_GUTTER = re.compile(r"( *\d+)(\t|→|: )")


def expanded(blocks):
    """The text of each result, with what its pointers name in their place."""
    return [
        _expand(block.text, blocks[:at], block.call_id) for at, block in enumerate(blocks) if block.kind == "result"
    ]


def _expand(text, before, call_id):
    if whole := _WHOLE.fullmatch(text):
        return _source(whole["source"], before, call_id)
    lines, source = [], None
    for line in text.split("\n"):
        if run := _RUN.fullmatch(line):
            source = (
                source if run["source"] == "that same text" else _source(run["source"], before, call_id).split("\n")
            )
        lines += _run(run, source, lines[-1]) if run else [line]
    return "\n".join(lines)


def _run(run, source, previous):
    first, last = int(run["first"] or 0), int(run["last"] or 0)
    if not run["by"]:
        anchor = previous[_GUTTER.match(previous).end() :] if run["own"] else previous
        (at,) = (at for at, line in enumerate(source, 1) if line == anchor)
        lines = source[at : at + int(run["count"] or int(run["end"]) - int(run["own"]) + 1)]
    elif run["by"] == "lines":
        # A model could count such a text's lines as they stand or as they were, so no pointer may ask it to.
        assert not any(line.startswith("[pxcache") for line in source)
        lines = source[first - 1 : last]
    else:
        numbered = {int(gutter[1]): line[gutter.end() :] for line in source if (gutter := _GUTTER.match(line))}
        lines = [numbered[number] for number in range(first, last + 1)]
    if not run["own"]:
        return lines
    gutter = _GUTTER.match(previous)
    return [f"{number:>{len(gutter[1])}}{gutter[2]}{line}" for number, line in enumerate(lines, int(run["own"]))]


def _source(words, before, call_id):
    if own := re.fullmatch(r"the (\w+) of this call", words):
        call = next(block for block in before if block.kind == "call" and block.call_id == call_id)
        return json.loads(call.text.split(" ", 1)[1])[own[1]]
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
