"""The report's sections on a subscription's quota, and on tools that were never called."""

import time

from pxcache_addon.cli.output import print_fields, print_table, say
from pxcache_addon.history.view import View
from pxcache_addon.reporting.quota import describe_quota
from pxcache_addon.reporting.summary import counted, dollars, tokens
from pxcache_addon.reporting.unused_tools import Unused
from pxcache_core.prompt.jsonio import Json


def sections_json(view: View) -> Json:
    return {"quota": view.quotas(), "unused_tools": view.unused_tools()}


def print_quota(view: View) -> None:
    if rows := [(host, describe_quota(quotas, time.time())) for host, quotas in view.quotas().items()]:
        say()
        print_fields("Subscription quota, as last reported; on a subscription, dollars are list prices", rows)


def print_unused_tools(view: View, top: int) -> None:
    if not (unused := view.unused_tools()):
        return
    rows = [(_named(one), tokens(one.tokens), f"{one.requests:,}", dollars(one.usd)) for one in unused[:top]]
    cut = f" ({top} of {len(unused):,})" * (len(unused) > top)
    say()
    print_table(
        f"Sent and never called{cut}; remove or defer them between conversations",
        ("tool", "tokens each time", "requests", "cost"),
        rows,
    )


def _named(unused: Unused) -> str:
    return f"MCP server {unused.name} ({counted(len(unused.tools), 'tool')})" if unused.is_server else unused.name
