"""The address of a PostgreSQL store, which shows no password when it is printed."""

import os
import re
from dataclasses import dataclass, field

from pxcache_addon.storage.folder import STORE_VARIABLE

_SCHEMES = ("postgresql://", "postgres://")
# No message quotes the URL, or libpq's complaint about it: in one that is malformed, any part may be the password.
_MALFORMED = (
    "the store must be a URL such as postgresql://user:password@host:5432/database, "
    "with any @, /, %, & or space in the password percent-encoded"
)
_NO_DRIVER = 'a PostgreSQL store needs the extra postgres: pip install ".[postgres]" in a checkout of pxcache'

_concealed: dict[str, str] = {}  # each URL, by what stands for it; this outlives a reload of the script, as options do


class BadStoreUrl(ValueError):
    """A store's URL cannot be used. It is no `BadInput`, since the status line must not load the core."""


@dataclass(frozen=True)
class StoreUrl:
    shown: str
    secret: str = field(repr=False)  # the whole URL

    def __str__(self) -> str:
        return self.shown

    @classmethod
    def parse(cls, url: str) -> "StoreUrl":
        """Check a URL without connecting. Raises BadStoreUrl, also if the driver is missing."""
        if not url.startswith(_SCHEMES):
            raise BadStoreUrl(_MALFORMED)
        try:
            import psycopg
            import psycopg_pool  # noqa: F401
        except ImportError:
            raise BadStoreUrl(_NO_DRIVER) from None
        try:
            parts = psycopg.conninfo.conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            raise BadStoreUrl(_MALFORMED) from None
        host = str(parts.get("host", ""))
        port = str(parts.get("port", ""))
        database = str(parts.get("dbname", ""))
        if "@" in host + database or not re.fullmatch(r"[\d,]*", port):  # libpq took some of a password for these
            raise BadStoreUrl(_MALFORMED)
        address = host
        if parts.get("user"):
            address = f"{parts['user']}@{address}"
        if port:
            address = f"{address}:{port}"
        return cls(f"postgresql://{address}/{database}", url)


def store_url(chosen: str | None = None) -> StoreUrl | None:
    """Return the chosen store, else that of the environment, else None. Raises BadStoreUrl."""
    url = (chosen or os.environ.get(STORE_VARIABLE, "")).strip()
    return StoreUrl.parse(_concealed.get(url, url)) if url else None


def concealed(url: str) -> str:
    """Return a text without the password, which `store_url` takes for `url` in this process. Raises BadStoreUrl."""
    if not url.strip() or url in _concealed:
        return url
    stand_in = f"{store_url(url)} (concealed, no. {len(_concealed) + 1})"
    _concealed[stand_in] = url.strip()
    return stand_in
