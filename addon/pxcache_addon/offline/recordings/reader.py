"""Tells the kind of a recording from its content, and hands it to that kind's reader."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

import msgspec

from pxcache_addon.files.reading import (
    JsonLines,
    UnreadableFile,
    json_documents,
    name_of,
    open_binary,
    peek,
    text_stream,
)
from pxcache_addon.offline.fields import Malformed
from pxcache_addon.offline.logs.finding import find_logs, holds_logs
from pxcache_addon.offline.logs.logged import Reader, decode_entry
from pxcache_addon.offline.logs.reading import AGENTS, LogReading, entries_in, hides_usage, is_entry, reader_for
from pxcache_addon.offline.passed_over import UNKNOWN_USAGE, Omissions, passed_over
from pxcache_addon.offline.recordings.conversation import is_conversation, read_conversation
from pxcache_addon.offline.recordings.har import is_har, read_har
from pxcache_addon.offline.recordings.rebuilt import Rebuilder
from pxcache_addon.offline.recordings.recorded import Recorded, is_request
from pxcache_core.catalog.models import ModelTable
from pxcache_core.prompt.jsonio import as_bytes, try_parse

Warn = Callable[[str], None]

_FLOW_FILE_START = re.compile(rb"\d+:\d+:")
_UNKNOWN_KIND = (
    f'expected a request body (with "messages", "input" or "contents"), a HAR file, a log of {AGENTS}, '
    "a conversation or a mitmproxy flow file"
)


class EmptyRecording(UnreadableFile):
    """A file or folder has nothing to play, which is no reason to give up on the others."""


def read_one_of_several(path: Path, models: ModelTable, warn: Warn = lambda remark: None) -> Iterator[Recorded]:
    """Yield what `read_recording` does, but only warn of a recording that has nothing in it."""
    try:
        yield from read_recording(path, models, warn)
    except EmptyRecording as error:
        warn(str(error))


def read_recording(
    path: Path | str, models: ModelTable | None = None, warn: Warn = lambda remark: None
) -> Iterator[Recorded]:
    """Yield the LLM requests of a file, or of the logs in a folder, in order. Raises `UnreadableFile`.

    What is damaged or unknown in a log is passed over, as is a bad file in a folder, and `warn` gets a remark on each.
    """
    name = name_of(path)
    models = models or ModelTable()
    if holds_logs(Path(path)):
        yield from _read_logs(Path(path), models, warn)
        return
    with open_binary(path) as stream:
        if _FLOW_FILE_START.match(peek(stream)):
            # mitmproxy takes longer to import than most files take to read.
            from pxcache_addon.offline.recordings.flows import read_flows

            omissions = Omissions(name, "flow")
            yield from read_flows(stream, name, omissions)
            _report(omissions, warn)
        else:
            values = _json_values(text_stream(stream), name, warn)
            yield from _read_json(values, name, Rebuilder(models, name), warn)


def _report(omissions: Omissions, warn: Warn) -> None:
    if omissions.remark:
        warn(omissions.remark)


def _read_logs(path: Path, models: ModelTable, warn: Warn) -> Iterator[Recorded]:
    problems: list[str] = []
    has_read = False
    for log in find_logs([path], problems):
        reading = LogReading(log, keeps_text=True)
        yield from map(Rebuilder(models, str(log)).request, reading)
        has_read |= not reading.failure
        if reading.failure:
            problems.append(reading.failure)
        elif reading.problem:
            warn(reading.problem)
    if problems and not (has_read or path.is_dir()):
        raise UnreadableFile(path, f"cannot be replayed: {problems[0]}")
    for problem in problems:
        warn(problem)


def _read_json(values: Iterable[tuple[int, Any]], name: str, rebuilder: Rebuilder, warn: Warn) -> Iterator[Recorded]:
    omissions = Omissions(name, "line")
    log: Reader | None = None
    is_empty = True
    for line, place, source, value in _records(values, name):
        is_empty = False
        try:
            if is_har(value):
                damaged = Omissions(name, "entry")
                yield from read_har(value, name, damaged)
                _report(damaged, warn)
            elif is_conversation(value):
                yield from read_conversation(value, source)
            elif is_request(value) and not (log and is_entry(value)):
                yield Recorded("", "", as_bytes(value), None, source)
            else:
                log = log or reader_for(value, keeps_text=True)
                if log is None or not is_entry(value):
                    raise Malformed(_UNKNOWN_KIND)
                text = as_bytes(value).decode()
                entry = decode_entry(log.decoder, text)
                if hides_usage(log, entry, text):
                    omissions.add(line, UNKNOWN_USAGE)
                yield from map(rebuilder.request, log.read(entry, line))
        except msgspec.ValidationError as error:
            raise UnreadableFile(name, str(error), place) from error
    if is_empty:
        raise EmptyRecording(name, "the file is empty")
    if log:
        yield from map(rebuilder.request, log.close())
    _report(omissions, warn)


def _records(values: Iterable[tuple[int, Any]], name: str) -> Iterator[tuple[int, str, str, Any]]:
    """Yield the line, place, source and value of each record. An array, or a whole log, stands for its items."""
    for line, value in values:
        items = entries_in(value) or value
        if isinstance(items, list):
            for number, item in enumerate(items, 1):
                yield line, f"line {line}, item {number}", f"{name}:{line}:item {number}", item
        else:
            yield line, f"line {line}", f"{name}:{line}", value


def _json_values(text: TextIO, name: str, warn: Warn) -> Iterator[tuple[int, Any]]:
    """Yield each JSON value with its line. JSON Lines may be very large and is streamed; other JSON is read whole."""
    opening = [text.readline(), text.readline()]  # Two, since the first may be damaged.
    if not any(line.startswith("{") and try_parse(line) for line in opening) or opening[0].strip() == "[":
        yield from json_documents("".join(opening) + text.read(), name)
        return
    lines = JsonLines(chain(opening, text))
    yield from lines
    if lines.first_bad_line:
        warn(passed_over(f"{name}, line {lines.first_bad_line}: not valid JSON", lines.bad_lines))
