"""Finds the tools and MCP servers that were sent again and again and never called."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Set

from msgspec import Struct

from pxcache_addon.reporting.figures import Amount

_LEAST_REQUESTS = 2
_MCP_SERVER = re.compile(r"mcp__(.+?)(?:__|$)|mcp_([^_]+)_")  # as Claude Code and Codex name tools, or Gemini CLI


class Unused(Struct, frozen=True):
    """A tool, or a whole MCP server, that was never called."""

    name: str
    is_server: bool
    tools: list[str]
    tokens: int  # on each request
    requests: int
    usd: float | None  # of the requests that have a price


def unused_tools(lists: Iterable[tuple[Mapping[str, int], Amount]], called: Set[str]) -> list[Unused]:
    """Return what was never called, dearest first. A server stands for its tools if none of them was called.

    Each list of tools gives the tokens of each definition, and comes with the cost of all requests that sent it.
    """
    used_servers = set(map(_server, called))
    shares: dict[tuple[str, bool], list[Unused]] = defaultdict(list)
    for sent, cost in lists:
        groups: dict[tuple[str, bool], list[str]] = defaultdict(list)
        for name in sent.keys() - called:
            server = _server(name)
            if server and server not in used_servers:
                groups[server, True].append(name)
            else:
                groups[name, False].append(name)
        whole = sum(sent.values()) or 1
        for key, names in groups.items():
            tokens = sum(sent[name] for name in names)
            usd = None if cost.usd is None else cost.usd * tokens / whole
            shares[key].append(Unused(*key, names, tokens, cost.requests, usd))
    found = (unused for unused in map(_summed, shares.values()) if unused.requests >= _LEAST_REQUESTS)
    return sorted(found, key=lambda unused: (-(unused.usd or 0), -unused.tokens * unused.requests, unused.name))


def _summed(shares: list[Unused]) -> Unused:
    requests = sum(one.requests for one in shares)
    priced = [one.usd for one in shares if one.usd is not None]
    tools = sorted({name for one in shares for name in one.tools})
    tokens = round(sum(one.tokens * one.requests for one in shares) / max(requests, 1))
    return Unused(shares[0].name, shares[0].is_server, tools, tokens, requests, sum(priced) if priced else None)


def _server(tool: str) -> str | None:
    """Return the MCP server that a tool belongs to, if its name tells."""
    found = _MCP_SERVER.match(tool)
    if found is None:
        return None
    return found[1] or found[2]
