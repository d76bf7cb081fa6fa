"""Tells the kind of a recording from its content, and hands it to that kind's reader."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from pxcache_addon.files import UnreadableFile, json_values, name_of, open_binary, peek
from pxcache_addon.recordings.conversation import is_conversation, read_conversation
from pxcache_addon.recordings.har import is_har, read_har
from pxcache_addon.recordings.recorded import Malformed, Recorded, encode, is_request
from pxcache_addon.recordings.transcript import Transcript, is_transcript_entry

_FLOW_FILE_START = re.compile(rb"\d+:\d+:")
_UNKNOWN_KIND = (
    'expected a request body (with "messages", "input" or "contents"), a HAR file, a Claude Code transcript, '
    "a conversation or a mitmproxy flow file"
)


def read_recording(path: Path | str) -> Iterator[Recorded]:
    """Yield the LLM requests of a file in its order, one at a time. Raises `UnreadableFile`."""
    name = name_of(path)
    with open_binary(path) as stream:
        if _FLOW_FILE_START.match(peek(stream)):
            # mitmproxy takes longer to import than most files take to read.
            from pxcache_addon.recordings.flows import read_flows

            yield from read_flows(stream, name)
        else:
            yield from _read_json(stream, name)


def _read_json(stream: BinaryIO, name: str) -> Iterator[Recorded]:
    transcript: Transcript | None = None
    is_empty = True
    for place, source, value in _records(stream, name):
        is_empty = False
        try:
            if is_har(value):
                yield from read_har(value, name)
            elif is_conversation(value):
                yield from read_conversation(value, source)
            elif is_request(value):
                yield Recorded("", "", encode(value), None, source)
            elif is_transcript_entry(value, follows_one=transcript is not None):
                transcript = transcript or Transcript()
                yield from transcript.read(value, source)
            else:
                raise Malformed(_UNKNOWN_KIND)
        except Malformed as error:
            raise UnreadableFile(name, str(error), place) from error
    if is_empty:
        raise UnreadableFile(name, "the file is empty")


def _records(stream: BinaryIO, name: str) -> Iterator[tuple[str, str, Any]]:
    """Yield the place, source and value of each record. An array stands for its items."""
    for line, value in json_values(stream, name):
        if isinstance(value, list):
            for number, item in enumerate(value, 1):
                yield f"line {line}, item {number}", f"{name}:{line}:item {number}", item
        else:
            yield f"line {line}", f"{name}:{line}", value
