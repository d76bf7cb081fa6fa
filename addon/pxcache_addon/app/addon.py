"""The addon as mitmproxy sees it: its options, and its parts in the order that their hooks run."""

from collections.abc import Collection

from mitmproxy import ctx
from mitmproxy.addonmanager import Loader
from mitmproxy.exceptions import OptionsError

from pxcache_addon.operations.draining import Draining
from pxcache_addon.operations.metrics import Metrics
from pxcache_addon.operations.tracing import Tracing
from pxcache_addon.proxy import codings, compat, faults, options
from pxcache_addon.proxy.access import Access
from pxcache_addon.proxy.calls import Calls
from pxcache_addon.proxy.housekeeping import Housekeeping
from pxcache_addon.proxy.htpasswd import Htpasswd
from pxcache_addon.proxy.keep_alive import KeepAlive
from pxcache_addon.proxy.labels import Labels
from pxcache_addon.proxy.purging import Purging
from pxcache_addon.proxy.relay import Relay
from pxcache_addon.proxy.service import Service
from pxcache_addon.proxy.shadow import ShadowChecks
from pxcache_addon.proxy.sign_in import SignIn
from pxcache_addon.proxy.sockets import Sockets
from pxcache_addon.reporting.recent import Store
from pxcache_addon.storage.store_url import BadStoreUrl
from pxcache_addon.web.explorer import Explorer, page_address
from pxcache_addon.web.flow_view import FlowView
from pxcache_addon.web.monitoring import Monitoring
from pxcache_addon.web.status import Status
from pxcache_addon.workspace.files import UnreadableFile
from pxcache_core.prompt.bad_input import BadInput

_IDLE_S = 2 * 3600  # mitmproxy's ten minutes would cut a reply during long reasoning


class Pxcache:
    def __init__(self) -> None:
        service = self._service = Service()
        keep_alive = KeepAlive(service)
        status, store = Status(service), Store()
        sockets, metrics = Sockets(service), Metrics(service)
        draining = Draining(service, sockets)
        self._is_running = False
        self.addons = [
            Labels(),
            Access(service),
            SignIn(service),
            Htpasswd(service.console, keep_alive.forget),
            Relay(service),
            status,
            draining,
            Explorer(service, status, store, Monitoring(service, metrics, draining)),
            Calls(service, keep_alive),
            sockets,
            metrics,
            Tracing(service),
            keep_alive,
            ShadowChecks(service),
            Housekeeping(service),
            Purging(service, [keep_alive.forget, store.forget]),
            FlowView(service, store),
        ]

    def load(self, loader: Loader) -> None:
        faults.show_tracebacks(False)
        compat.set_idle_timeout(_IDLE_S)
        compat.set_default("stream_large_bodies", str(codings.MAX_BODY_BYTES))  # for bodies of unannounced length
        for declaration in options.declarations():
            loader.add_option(*declaration)
        try:
            options.adopt_deferred(ctx.options)
        except BadInput as error:
            self._service.console.refuse(str(error))

    def configure(self, updated: Collection[str]) -> None:
        if not any(name.startswith(options.PREFIX) or name == "proxyauth" for name in updated):
            return
        faults.show_tracebacks(ctx.options.pxcache_debug)
        try:
            self._service.configure(options.read(ctx.options, self._service.config))
        except (BadInput, BadStoreUrl, UnreadableFile) as error:
            if self._is_running:
                raise OptionsError(str(error)) from None
            self._service.console.refuse(str(error))  # raising here would print a traceback

    def running(self) -> None:
        service, self._is_running = self._service, True
        service.console.take_over()
        service.console.say(f"is on with the {service.config.settings.profile} profile; state in {service.state.place}")
        if address := page_address():
            service.console.say(f"explains each request at {address}")

    def done(self) -> None:
        self._service.console.hand_back()
        self._service.close()
