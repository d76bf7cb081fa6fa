import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click

from pxcache_addon.cli import Failure
from pxcache_addon.cli.launching import port_option, profile_option, settings_of
from pxcache_addon.cli.output import Cell, console, gain, print_fields, print_table, say, styled
from pxcache_addon.cli.report import print_total
from pxcache_addon.demo import Simulator, agent
from pxcache_addon.demo.prompt import Refusal
from pxcache_addon.launch.background import BackgroundProxy, ProxyFailed
from pxcache_addon.launch.plan import Plan
from pxcache_addon.launch.routing import proxy_url, status_at
from pxcache_addon.reporting.figures import Figures as Totals
from pxcache_addon.reporting.summary import cause_of, dollars, percent, place, tokens
from pxcache_addon.storage.events import read_events
from pxcache_core.diagnostics.event import Event

_LOG_WAIT_S = 30


@click.command("demo")
@profile_option
@click.option("--page", is_flag=True, help="Leave the live page up until Ctrl-C.")
@port_option(default=0, help="The page's port. [default: a free one]")
def command(profile: str | None, page: bool, port: int) -> None:
    """Send a generated agent conversation through the real proxy to a simulated provider.

    It needs no key and no network, and leaves your own ledger, log and settings alone.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the folder is removed then too
    say(
        styled("SIMULATED", "bold yellow"), f": a generated conversation, the real proxy, a stand-in for {agent.MODEL}."
    )
    with tempfile.TemporaryDirectory(prefix="pxcache-demo-") as scratch, Simulator(agent.model) as provider:
        folder = Path(scratch, "state")
        isolation = [f"confdir={scratch}", f"mode=reverse:{provider.url}", "pxcache_probe=true"]
        try:
            with BackgroundProxy(Plan.of(port, settings_of(profile, folder, isolation), {})) as proxy:
                with console(stderr=True).status("The agent is fixing a bug"):
                    _await_events(proxy.port, len(agent.converse(proxy.port)))
                _print(list(read_events(folder)))
                if page:
                    _leave_up(proxy.port, folder)
                else:
                    say("Next: `pxcache run -- claude` (or any other tool), or `pxcache demo --page` to look inside.")
        except (ProxyFailed, Refusal) as error:
            raise Failure(f"the demo failed: {error}") from None


def _await_events(port: int, count: int) -> None:
    """Wait for `count` events, which are logged just after their replies."""
    deadline = time.monotonic() + _LOG_WAIT_S
    while not (status := status_at(port)) or sum(status["events_by_kind"].values()) < count:
        if time.monotonic() > deadline:
            raise ProxyFailed("the proxy did not log every request")
        time.sleep(0.02)


def _print(events: list[Event]) -> None:
    say()
    headings = ("turn", "after", "direct", "sent", "cache hit", "saved", "what happened")
    print_table("Input tokens, turn by turn", headings, map(_row, events, agent.DOINGS), left=(1, 6))
    for event in events:
        if miss := event.miss:
            rows = [("cause", cause_of(miss))]
            rows += [("where", place(miss.place))] if miss.place else []
            rows += [("lost", f"{tokens(miss.lost_tokens)} tokens, {dollars(miss.lost_usd)}"), ("advice", miss.advice)]
            say()
            print_fields(f"The cache miss at turn {event.turn}", rows)
    say()
    print_total(Totals.of(events), "simulated")
    say()
    say(styled("The provider and its bill are simulated. Your saving depends on your model and your work.", "yellow"))


def _row(event: Event, doing: str) -> list[Cell]:
    happened = styled(f"MISS: {event.miss.cause}", "red") if event.miss else ", ".join(event.steps)
    direct, sent, saved = (
        (bill.direct_tokens, bill.billed_tokens, bill.saved_usd) if (bill := event.bill) else [None] * 3
    )
    figures = tokens(direct), tokens(sent), percent(event.hit_rate), gain(dollars(saved), saved)
    return [str(event.turn), doing, *figures, happened]


def _leave_up(port: int, folder: Path) -> None:
    with suppress(KeyboardInterrupt):
        say("Other commands can read this conversation too: ", f"pxcache inspect --dir {folder}")
        say("The page is at ", styled(f"{proxy_url(port)}/pxcache", "bold"), " until you press Ctrl-C.")
        while True:
            time.sleep(60)
