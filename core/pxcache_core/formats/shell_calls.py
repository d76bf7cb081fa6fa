"""The items of Responses' `shell` tool, where the client runs the commands.

One output item holds a `stdout`, a `stderr` and an outcome for each command. Each stream that has text is a result
of its own, so a step changes only that string, and the item keeps its shape and its outcomes.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from pxcache_core.formats.fields import dig, objects
from pxcache_core.formats.parts import (
    opaque,
)
from pxcache_core.prompt.blocks import SHELL_OUTPUT, Block, Call, Kind
from pxcache_core.prompt.jsonio import Json, as_text, try_parse

SHELL_CALL = "shell_call"

_STREAMS = ("stdout", "stderr")


def hosted_calls(items: Iterable[Any]) -> set[str]:
    """Return the ids of the calls that the provider runs. Their output is part of its reply, and is never changed."""
    ids = (item.get("call_id") for item in items if item.get("type") == SHELL_CALL and is_hosted(item))
    return {ident for ident in ids if isinstance(ident, str)}


def is_hosted(node: Any) -> bool:
    """Return whether a shell tool, or a call of one, runs at the provider and not on the client's side."""
    return dig(node, "environment", "type") not in (None, "local")


def read_call(item: Json, index: int) -> Block:
    """Return the block of a call. It is opaque for one that is hosted or of an unknown shape."""
    commands = dig(item, "action", "commands")
    ident = item.get("call_id")
    if is_hosted(item) or not (isinstance(commands, list) and isinstance(ident, str)):
        return opaque(item, "assistant", index, SHELL_CALL)
    call = Call("shell", as_text({"commands": commands}))
    return Block(Kind.CALL, "assistant", call.source, item, index, SHELL_CALL, ident, call, fixed=True)


def read_output(item: Json, index: int, hosted: set[str]) -> list[Block]:
    """Return a block for each stream with text, or nothing for an item that is hosted or of an unknown shape."""
    chunks = objects(item.get("output"))
    ident = item.get("call_id")
    if not isinstance(ident, str) or ident in hosted or "created_by" in item or chunks != item.get("output"):
        return []
    if not all(isinstance(chunk.get(stream), str) for chunk in chunks for stream in _STREAMS):
        return []
    blocks = []
    for at, chunk in enumerate(chunks):
        for stream in [stream for stream in _STREAMS if chunk[stream]] or ["stdout"]:
            place = as_text({"chunk": at, "of": len(chunks), "stream": stream, "outcome": chunk.get("outcome")})
            block = Block(Kind.RESULT, "user", chunk[stream], item, index, SHELL_OUTPUT, ident, extra=place)
            block.error = dig(chunk, "outcome", "type") == "timeout"
            blocks.append(block)
    return blocks


def call_behind(result: Block, call: Call) -> Call:
    """Return the call narrowed to one stream of one command, so that a note can name just that text."""
    place = try_parse(result.extra)
    commands = call.arguments.get("commands")
    if isinstance(commands, list) and len(commands) == place["of"]:
        return Call(f"shell.{place['stream']}", as_text({"commands": [commands[place["chunk"]]]}))
    if place["of"] > 1:
        return Call(f"shell.part{place['chunk'] + 1}.{place['stream']}", call.source)
    return Call(f"shell.{place['stream']}", call.source)


def write_output(item: Json, results: Sequence[Block]) -> Json:
    """Return the output item with the text of `results` in their streams."""
    chunks = [dict(chunk) for chunk in item["output"]]
    for result in results:
        place = try_parse(result.extra)
        chunks[place["chunk"]][place["stream"]] = result.text
    return item | {"output": chunks}


def is_shell(block: Block) -> bool:
    """Return whether a block is a shell call that the client runs, or a stream of its output."""
    return block.is_tool_part and dig(block.node, "type") in (SHELL_CALL, SHELL_OUTPUT)
