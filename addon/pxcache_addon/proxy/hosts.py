"""Names and addresses: the user's own LLM hosts, and what counts as this machine."""

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from pxcache_addon.proxy.addresses import parse_address

_ENTRY = re.compile(r"(?:https?://)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.*-]+))(?::(?P<port>\d{1,5}))?(?:/\S*)?")


class HostPattern(NamedTuple):
    name: str
    port: int | None

    @classmethod
    def parse(cls, entry: str) -> "HostPattern":
        """A base URL stands for its host and port. Raises ValueError."""
        if not (found := _ENTRY.fullmatch(entry.lower())):
            raise ValueError("hosts must be names such as llm.example.com, *.example.com or localhost:8000")
        return cls(found["ipv6"] or found["name"], int(found["port"]) if found["port"] else None)

    def matches(self, host: str, port: int) -> bool:
        return fnmatchcase(host.lower(), self.name) and self.port in (None, port)


def is_loopback(host: str) -> bool:
    try:
        return parse_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
