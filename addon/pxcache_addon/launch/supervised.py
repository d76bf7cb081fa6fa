"""The script for a BackgroundProxy: the addon, and its end of the conversation with the parent process."""

import asyncio
import json
import os
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import asdict

from mitmproxy import ctx

from pxcache_addon.launch.tally import Tally
from pxcache_addon.proxy.addon import Pxcache
from pxcache_addon.web.status import Status

_HANG_UP_S = 0.05  # for the connections of a program that has just ended to be seen closing


class Supervised(Pxcache):
    def running(self) -> None:
        super().running()
        self._tally = Tally()
        self._service.audience.at_once.append(lambda report: self._tally.add(report.event))
        threading.Thread(target=self._watch_parent, args=[asyncio.get_running_loop()], daemon=True).start()
        if not ctx.master.addons.get("errorcheck").logger.has_errored:
            server = next(iter(ctx.master.addons.get("proxyserver").servers))
            _tell_parent([server.listen_addrs[0][1], self._service.config.hosts, server.mode.type_name])

    def _watch_parent(self, loop: asyncio.AbstractEventLoop) -> None:
        """The input closes however the parent ends. Reading it through sys.stdin would hold a lock at exit."""
        said = b"0\n" + b"".join(iter(lambda: os.read(0, 64), b""))
        if orphan := int(said.split()[-1]):
            with suppress(OSError):
                os.kill(orphan, signal.SIGTERM)
        asyncio.run_coroutine_threadsafe(self._wind_up(), loop)

    async def _wind_up(self) -> None:
        try:
            await asyncio.sleep(_HANG_UP_S)
            await self._service.rewrite(lambda: None)  # waits for the events under way
            status = next(addon for addon in self.addons if isinstance(addon, Status))
            _tell_parent(asdict(self._tally.outcome(status.as_json(), os.environ)))
        finally:
            ctx.master.shutdown()


def _tell_parent(message: object) -> None:
    with suppress(OSError):
        print(json.dumps(message), file=sys.__stdout__, flush=True)


addons = [Supervised()]
