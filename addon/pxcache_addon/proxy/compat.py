"""What differs between mitmproxy 11 and 12."""

import sys
from importlib import import_module
from typing import Any

from mitmproxy import version

IS_11 = version.VERSION.startswith("11.")

# Whichever zstd binding this mitmproxy depends on.
zstd: Any = import_module(
    "zstandard" if IS_11 else f"{'compression' if sys.version_info >= (3, 14) else 'backports'}.zstd"
)


def zstd_decompressor() -> Any:
    return zstd.ZstdDecompressor().decompressobj() if IS_11 else zstd.ZstdDecompressor()
