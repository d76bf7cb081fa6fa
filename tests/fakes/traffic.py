"""Made-up events of a team, with every kind of figure that the history sums."""

import random

from pxcache_core.diagnostics.causes import ADVICE, Cause, Miss
from pxcache_core.diagnostics.event import Bill, Event, Holdout, Prefixes, Rereads, Shadow, ToolUse
from pxcache_core.prompt.usage import Quota, Usage

START = 1_790_000_000.0
DAY = 86_400
PRICES = {"claude-fable-5": 1e-5, "claude-haiku-4-5": 1e-6, "gpt-5.5": 5e-6, "local-llama": None}
CAUSES = (Cause.EXPIRED, Cause.CLOCK, Cause.TOOLS_ADDED, Cause.EPOCH)
TOOLS = {"Read": 400, "Bash": 900, "mcp__github__issues": 300, "mcp__github__pulls": 400}


def traffic(requests, days=90, tenants=("", "ann", "bo"), customers=3, turns=20, pause=4000, seed=0):
    """Yield conversations of about `turns` requests each, which begin evenly over `days`."""
    pick, made = random.Random(seed), 0
    while made < requests:
        at, name = START + days * DAY * made / requests, f"{seed:02x}{made:08x}"
        own = {"conversation": name, "tenant": pick.choice(tenants), "model": pick.choice(list(PRICES))}
        tags = {"feature": pick.choice(["search", "chat"]), "customer": str(pick.randrange(customers))}
        own["tags"] = pick.choice([{}, tags, tags, {"feature": tags["feature"]}])
        group = pick.choice([None, "treated", "treated", "held_out"])
        for turn in range(min(pick.randint(1, 2 * turns - 1), requests - made)):
            yield _event(pick, group, id=f"{seed:02x}{made:08x}", time=at, turn=turn, **own)
            at, made = at + pick.uniform(1, pause), made + 1


def _event(pick, group, **fields):
    kinds = ["turn", "keep_alive", "side", "skipped", "shadow"]
    [kind] = pick.choices(kinds, [88, 5, 4, 2, 1]) if fields["turn"] else ["turn"]
    event, price = Event(kind=kind, host="api.anthropic.com", **fields), PRICES[fields["model"]]

    def usd(units):
        return price and round(units * price, 9)

    if kind in ("side", "skipped"):
        event.conversation = ""
    if kind == "skipped":
        event.outcome = "rejected"
        return event
    size, output, saved = pick.randint(2000, 90_000), pick.randint(1, 900), pick.randint(-500, 5000)
    read, recovered = pick.randint(0, size), size * (pick.random() < 0.03)
    units, bases = size - read + read // 10, (pick.choice(["reported"] * 9 + ["estimated"]), "estimated")
    sizes = size, size + saved, saved, units, units + saved
    dollars = usd(units), usd(units + saved), usd(saved)
    event.usage = Usage(size, size - read, read, 0, {}, output)
    event.bill = Bill(*bases, *sizes, *dollars, recovered, usd(recovered), usd(5 * output))
    event.client = event.sent = Prefixes(pick.randbytes(32).hex(), pick.randbytes(32).hex(), 4 * size, 5 * size)
    if kind == "shadow":
        event.shadow = Shadow("", ("budget",), "", pick.choice([0, 0.5, 1]), pick.random() < 0.2)
    if kind == "turn":
        event.tools = ToolUse(TOOLS, ["Read"], usd(200))
        event.quota = [Quota("5h", round(pick.random(), 2), event.time + 3600)] * (event.model != "gpt-5.5")
        event.holdout = group and Holdout(group, event.conversation, event.turn % 5 == 0, pick.randint(0, 1))
        event.rereads = [Rereads("mask", pick.randint(0, 1), 90, 9.0, usd(9))] * (pick.random() < 0.2)
        if pick.random() < 0.08:
            cause = pick.choice(CAUSES)
            event.miss = Miss(cause, "", size, usd(size), "reported", ADVICE[cause])
    return event
