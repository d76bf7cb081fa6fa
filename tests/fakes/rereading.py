"""The conversation of the tests through a proxy: an agent that reads a file twice, which every profile shortens."""

import re

from tests.fakes.work import START, log, numbered, read, run, source

CACHEABLE = START.user(log("failure", 250))  # longer than any model's minimum
_POINTER = re.compile(r"\[pxcache: .*(is identical to|are the same as)")


def text_of(path):
    return numbered(source(path, 100))


def first_read(talk=START, path="a.py"):
    return run(read(talk, path, source(path, 100)), f"git log {path}", "nothing yet")


def reread(talk=START, path="a.py"):
    return read(first_read(talk, path), path, source(path, 100))


def is_pointer(result):
    return len(result) < 1000 and bool(_POINTER.search(result))


def extends(later, earlier):
    """Of two requests as the provider saw them, cache markers aside."""
    return later.blocks[: len(earlier.blocks)] == earlier.blocks
