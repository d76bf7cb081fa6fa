"""The script for `mitmdump -s`. mitmproxy runs it outside `sys.modules`, so the work is done in the packages."""

import logging
import sys
from pathlib import Path

_CHECKOUT = Path(__file__).resolve().parents[1]
_IS_CHECKOUT = (_CHECKOUT / "core" / "pxcache_core").is_dir()

if _IS_CHECKOUT:
    sys.path[:0] = [str(_CHECKOUT / "core"), str(_CHECKOUT / "addon")]

try:
    from pxcache_addon.proxy.addon import Pxcache
except ModuleNotFoundError as error:
    _SOURCE = f'"{_CHECKOUT}"' if _IS_CHECKOUT else "pxcache"
    _FIX = (
        "This mitmproxy is a standalone binary, which cannot take packages."
        if getattr(sys, "frozen", False)
        else f'Install it beside mitmproxy: "{sys.executable}" -m pip install {_SOURCE} '
        f"(with pipx: pipx inject mitmproxy {_SOURCE}; with uv: uv tool install mitmproxy --with {_SOURCE})."
    )
    logging.error(f"pxcache needs the package {error.name}. {_FIX} In a checkout, scripts/run sets up all it needs.")
else:
    addons = [Pxcache()]
