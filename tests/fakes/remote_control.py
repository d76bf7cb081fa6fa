"""A script beside the addon that lets a test change options and plant faults in a running mitmdump.

Each line of standard input names a function below and its arguments, as a JSON list. See `Proxy.do`.
"""

import asyncio
import gc
import inspect
import json
import os
import pkgutil
import signal
import threading
import traceback

from mitmproxy import ctx
from mitmproxy.exceptions import OptionsError

_originals = []
_stalled, _healed = threading.Event(), threading.Event()


class PanicException(BaseException):
    """As Rust libraries raise it."""


def set_options(options):
    try:
        ctx.options.update(**options)
    except OptionsError as error:
        return str(error)


async def switch_mode(mode):
    """Returns the new port."""
    server = ctx.master.addons.get("proxyserver")
    ctx.options.update(mode=[mode])
    while server.servers.is_updating or [instance.mode.full_spec for instance in server.servers] != [mode]:
        await asyncio.sleep(0.001)
    return server.listen_addrs()[0][1]


def plant(target, fault, message=""):
    """Make the function `target`, as in "module:Class.method", misbehave until `heal`.

    `fault` is "raise", "panic", "kill" for `kill -9`, "stall" to wait and then go on, or "deny" to return False.
    """
    usual = pkgutil.resolve_name(target)
    _stalled.clear()
    _healed.clear()

    def faulty(*arguments, **keywords):
        if fault == "deny":
            return False
        if fault == "stall":
            _stalled.set()
            _healed.wait()
            return usual(*arguments, **keywords)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        raise {"raise": RuntimeError, "panic": PanicException}[fault](message)

    assign(target, faulty)


def assign(target, value):
    module, _, name = target.partition(":")
    holder, _, name = name.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{holder}")
    _originals.append((owner, name, getattr(owner, name)))
    setattr(owner, name, value)


async def wait_for_stall():
    await asyncio.to_thread(_stalled.wait)


def heal():
    _healed.set()
    while _originals:
        setattr(*_originals.pop())


async def wait_for_vocabulary():
    await asyncio.to_thread(pkgutil.resolve_name("pxcache_core.tokens:vocabulary"))


async def catch_up():
    await _service().rewrite(lambda: None)
    _service().audience.catch_up()


async def reset():
    """Forget what a test did, apart from the state folder."""
    heal()
    await catch_up()
    ctx.master.addons.get("pxcache-keep-alive").done()
    _service().console.__init__()  # so that it gives each warning again
    ours = [name for name in ctx.options.keys() if name.startswith("pxcache_")]  # noqa: SIM118 (it is no dict)
    kept = ("pxcache_dir", "pxcache_hosts")
    others = ("save_stream_file", "stream_large_bodies", "connection_strategy", "map_local")
    ctx.options.update(**{name: ctx.options.default(name) for name in (*ours, *others) if name not in kept})


async def count_requests_in_memory():
    await catch_up()
    gc.collect()
    return sum(type(thing).__name__ == "Exchange" for thing in gc.get_objects())


def _service():
    return ctx.master.addons.get("pxcache-calls")._service


async def _answer(action, *arguments):
    result = globals()[action](*arguments)
    return await result if inspect.isawaitable(result) else result


def _serve(loop):
    for line in open(0, "rb", buffering=0):  # noqa: SIM115 (a buffer's lock would hold up the exit)
        try:
            result = asyncio.run_coroutine_threadsafe(_answer(*json.loads(line)), loop).result()
        except Exception:  # the test is at fault, and should not have to wait to learn it
            traceback.print_exc()
            os._exit(1)
        loop.call_soon_threadsafe(print, "remote control:", json.dumps(result))


def running():
    threading.Thread(target=_serve, args=(asyncio.get_running_loop(),), daemon=True).start()
