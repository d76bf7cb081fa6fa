"""The last script that a Proxy loads. mitmdump's own "listening" line comes before start-up can still fail."""

from mitmproxy import ctx


def running():
    if not ctx.master.addons.get("errorcheck").logger.has_errored:
        print("ready on port", ctx.master.addons.get("proxyserver").listen_addrs()[0][1])
