"""The script for a BackgroundProxy: loads the addon and reports to the parent process."""

import asyncio
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import asdict

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader

from pxcache_addon.launch.guard import Guard
from pxcache_addon.launch.plan import LIMITS_OPTION, Limits
from pxcache_addon.launch.prediction import Prediction
from pxcache_addon.launch.tally import Tally
from pxcache_addon.proxy.addon import Pxcache
from pxcache_addon.proxy.keep_alive import renewal_notice
from pxcache_addon.web.status import Status
from pxcache_core.conversation.exchange import Exchange
from pxcache_core.diagnostics.outcome import Outcome

_HANG_UP_S = 0.05  # for the connections of a program that has just ended to be seen closing


class Supervised(Pxcache):
    """The addon, with the messages that `BackgroundProxy` expects of its process."""

    def load(self, loader: Loader) -> None:
        loader.add_option(LIMITS_OPTION, str, "", "The limits of `pxcache run`, as JSON.")
        super().load(loader)

    def running(self) -> None:
        super().running()
        limits = getattr(ctx.options, LIMITS_OPTION)
        self._summary = self._guard(Limits(**json.loads(limits))) if limits else self._tally()
        threading.Thread(target=self._watch_parent, args=[asyncio.get_running_loop()], daemon=True).start()
        if not ctx.master.addons.get("errorcheck").logger.has_errored:
            server = next(iter(ctx.master.addons.get("proxyserver").servers))
            config = self._service.config
            _tell_parent([server.listen_addrs[0][1], config.hosts, server.mode.type_name, renewal_notice(config)])

    def _tally(self) -> Tally:
        tally = Tally()
        self._service.events.listen(lambda report: tally.add(report.event))
        return tally

    def _guard(self, limits: Limits) -> Guard:
        """Start checking the limits. A mock's usage is made up, so a prediction takes its place."""
        service = self._service
        guard = Guard(limits)
        prediction = Prediction()

        def amend(exchange: Exchange, outcome: Outcome) -> Outcome:
            is_provider = service.engine.models.knows_host(exchange.request.host)
            if limits.hits == "reported" or (limits.hits == "auto" and is_provider):
                return outcome
            return prediction.amend(exchange, outcome)

        service.amend = amend
        service.events.listen(guard.add)
        return guard

    def _watch_parent(self, loop: asyncio.AbstractEventLoop) -> None:
        """Shut down when the parent closes our input. If it died, first end the command that it was running."""
        received = b"0\n"
        while chunk := os.read(0, 64):  # `sys.stdin` would hold a lock at exit
            received += chunk
        orphan = int(received.split()[-1])
        if orphan:
            with suppress(OSError):
                os.kill(orphan, signal.SIGTERM)
        asyncio.run_coroutine_threadsafe(self._report_and_stop(), loop)

    async def _report_and_stop(self) -> None:
        try:
            await asyncio.sleep(_HANG_UP_S)
            await self._service.until_reported()
            status = next(addon for addon in self.addons if isinstance(addon, Status))
            _tell_parent(asdict(self._summary.outcome(status.as_json(), os.environ)))
        finally:
            ctx.master.shutdown()


def _tell_parent(message: object) -> None:
    with suppress(OSError):
        print(json.dumps(message), file=sys.__stdout__, flush=True)


addons = [Supervised()]
