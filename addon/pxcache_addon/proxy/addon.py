"""The addon as mitmproxy sees it: its options, and its parts in the order that their hooks run."""

from collections.abc import Collection

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError

from pxcache_addon.files import UnreadableFile
from pxcache_addon.proxy import options
from pxcache_addon.proxy.access import Access
from pxcache_addon.proxy.calls import Calls
from pxcache_addon.proxy.flow_view import FlowView
from pxcache_addon.proxy.housekeeping import Housekeeping
from pxcache_addon.proxy.keep_alive import KeepAlive
from pxcache_addon.proxy.service import Service
from pxcache_addon.proxy.sockets import Sockets
from pxcache_addon.web.explorer import Explorer, page_address
from pxcache_addon.web.status import Status
from pxcache_addon.web.store import Store


class Pxcache:
    def __init__(self) -> None:
        service = self._service = Service()
        keep_alive = KeepAlive(service)
        status, store = Status(service), Store()
        self._is_running = False
        self.addons = [
            Access(service),
            status,
            Explorer(service, status, store),
            Calls(service, keep_alive),
            Sockets(service),
            keep_alive,
            Housekeeping(service),
            FlowView(service, store),
        ]

    def load(self, loader: Loader) -> None:
        for declaration in options.declarations():
            loader.add_option(*declaration)
        try:
            options.adopt_deferred(ctx.options)
        except ValueError as error:
            self._service.console.refuse(str(error))

    def configure(self, updated: Collection[str]) -> None:
        if not any(name.startswith(options.PREFIX) for name in updated):
            return
        try:
            self._service.configure(options.read(ctx.options, self._service.config))
        except (ValueError, UnreadableFile) as error:
            if self._is_running:
                raise OptionsError(str(error)) from None
            self._service.console.refuse(str(error))  # raising here would print a traceback

    def running(self) -> None:
        service, self._is_running = self._service, True
        service.console.take_over()
        service.console.say(
            f"is on with the {service.config.settings.profile} profile; state in {service.state.folder}"
        )
        if address := page_address():
            service.console.say(f"explains each request at {address}")

    def done(self) -> None:
        self._service.console.hand_back()
        self._service.close()
