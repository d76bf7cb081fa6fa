"""Which tools a request defines, what their definitions cost, and which of them the model has called."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

from pxcache_core.catalog.models import Model
from pxcache_core.diagnostics.billing import Account
from pxcache_core.diagnostics.event import ToolUse
from pxcache_core.formats.base import definition, dig, word
from pxcache_core.prompt.blocks import Block, Kind, Prompt
from pxcache_core.prompt.layers import label, static_length
from pxcache_core.prompt.usage import Reply

_CALLED_BY_NAME = (None, "function", "custom", "namespace")


def renamed_tools(prompt: Prompt) -> dict[str, str]:
    """Return the tools that are reported under another name than their own.

    A member of an MCP server's namespace gets the server's name in front. The name is empty for a tool whose calls
    cannot be told, so that it is never said to be unused: one built into the provider, or a namespace's heading.
    """
    renamed, namespace = {}, ""
    for block in prompt.tools:
        fields = definition(block.node)
        is_heading = fields.get("type") == "namespace" and "tools" not in fields
        if is_heading or "name" not in fields or fields.get("type") not in _CALLED_BY_NAME:
            renamed[label(block.name)], namespace = "", block.name if is_heading else namespace
        elif (name := _qualified(namespace, block.name)) != block.name:
            renamed[label(block.name)] = label(name)
    return renamed


def tool_use(
    account: Account, model: Model, prompt: Prompt, reply: Reply, renamed: Mapping[str, str]
) -> ToolUse | None:
    """Return the request's use of tools, or None if it defines none. `model` is priced at the reply's tiers."""
    shape, sent = account.sent.shape, Counter[str]()
    for at, layer in enumerate(shape.layers[: static_length(shape.layers)]):
        if layer.kind is Kind.TOOL and (name := renamed.get(layer.name, layer.name)):
            sent[name] += shape.sums[at + 1] - shape.sums[at]
    if not (tokens := sent.total()):
        return None
    names = {layer.name for layer in account.client.shape.layers if layer.kind is Kind.CALL}
    names |= {label(call.name) for call in reply.calls.values()} | set(map(label, reply.called))
    called = {renamed.get(name) or name for name in names} | set(_namespaces([*prompt.blocks, *reply.blocks]))
    units = tokens * shape.rules.read + account.surcharge(max(tokens - account.read, 0))  # they open the prefix
    return ToolUse(dict(sent), sorted(filter(None, called)), model.dollars(units, shape.tokens, account.sent.now))


def _qualified(namespace: str, name: str) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace.startswith("mcp__") else name


def _namespaces(blocks: Iterable[Block]) -> Iterator[str]:
    return (label(word(dig(block.node, "namespace"))) for block in blocks if block.kind is Kind.CALL)
