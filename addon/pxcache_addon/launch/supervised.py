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

from pxcache_addon.app.addon import Pxcache
from pxcache_addon.launch.guard import Guard
from pxcache_addon.launch.limits import OPTION, Limits
from pxcache_addon.launch.prediction import Prediction
from pxcache_addon.launch.tally import Tally
from pxcache_addon.proxy.keep_alive import renewal_notice
from pxcache_addon.web.status import Status
from pxcache_core.diagnostics.outcome import Outcome
from pxcache_core.pipeline.exchange import Exchange

_HANG_UP_S = 0.05  # for the connections of a program that has just ended to be seen closing


class Supervised(Pxcache):
    def load(self, loader: Loader) -> None:
        loader.add_option(OPTION, str, "", "The limits of `pxcache run`, as JSON.")
        super().load(loader)

    def running(self) -> None:
        super().running()
        limits = getattr(ctx.options, OPTION)
        self._summary = self._guard(Limits(**json.loads(limits))) if limits else self._tally()
        threading.Thread(target=self._watch_parent, args=[asyncio.get_running_loop()], daemon=True).start()
        if not ctx.master.addons.get("errorcheck").logger.has_errored:
            server = next(iter(ctx.master.addons.get("proxyserver").servers))
            config = self._service.config
            _tell_parent([server.listen_addrs[0][1], config.hosts, server.mode.type_name, renewal_notice(config)])

    def _tally(self) -> Tally:
        tally = Tally()
        self._service.events.immediate.append(lambda report: tally.add(report.event))
        return tally

    def _guard(self, limits: Limits) -> Guard:
        service, guard, prediction = self._service, Guard(limits), Prediction()

        def amend(exchange: Exchange, outcome: Outcome) -> Outcome:
            is_provider = service.engine.models.knows_host(exchange.request.host)
            is_trusted = is_provider if limits.hits == "auto" else limits.hits == "reported"
            return outcome if is_trusted else prediction.amend(exchange, outcome)

        service.amend = amend
        service.events.immediate.append(guard.add)
        return guard

    def _watch_parent(self, loop: asyncio.AbstractEventLoop) -> None:
        """Shut down when the parent ends and so closes our input. sys.stdin would hold a lock at exit."""
        said = b"0\n" + b"".join(iter(lambda: os.read(0, 64), b""))
        if orphan := int(said.split()[-1]):
            with suppress(OSError):
                os.kill(orphan, signal.SIGTERM)
        asyncio.run_coroutine_threadsafe(self._wind_up(), loop)

    async def _wind_up(self) -> None:
        try:
            await asyncio.sleep(_HANG_UP_S)
            await self._service.until_booked()
            status = next(addon for addon in self.addons if isinstance(addon, Status))
            _tell_parent(asdict(self._summary.outcome(status.as_json(), os.environ)))
        finally:
            ctx.master.shutdown()


def _tell_parent(message: object) -> None:
    with suppress(OSError):
        print(json.dumps(message), file=sys.__stdout__, flush=True)


addons = [Supervised()]
