"""Host patterns, what counts as this machine, and which addresses the proxy may connect to for a tenant.

Nothing here touches the network.
"""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import NamedTuple

Address = IPv4Address | IPv6Address

_NAT64 = ip_network("64:ff9b::/96")
# Most clouds hand out a machine's credentials at a link-local address. AWS, Google, Alibaba and Azure also use these.
_METADATA = frozenset(map(ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16")))
_ENTRY = re.compile(r"(?:https?://)?(?:\[(?P<ipv6>[0-9a-f:.]+)\]|(?P<name>[\w.*-]+))(?::(?P<port>\d{1,5}))?(?:/\S*)?")


class HostPattern(NamedTuple):
    """A host name in which `*` matches anything, on one port or on any."""

    name: str
    port: int | None

    @classmethod
    def parse(cls, entry: str) -> "HostPattern":
        """Read an option's entry. A base URL stands for its host and port. Raises ValueError."""
        found = _ENTRY.fullmatch(entry.lower())
        if found is None:
            raise ValueError("hosts must be names such as llm.example.com, *.example.com or localhost:8000")
        port = int(found["port"]) if found["port"] else None
        return cls(found["ipv6"] or found["name"], port)

    def matches(self, host: str, port: int) -> bool:
        return fnmatchcase(host.lower(), self.name) and self.port in (None, port)


@lru_cache(256)  # it is asked for each request, and parsing an address is slow
def is_loopback(host: str) -> bool:
    try:
        return parse_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_address(text: str) -> Address:
    """Return an address without its zone, and an IPv4 address as such even if it is written as IPv6."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv4Address):
        return address
    return address.ipv4_mapped or address


def leads_to_loopback(address: Address) -> bool:
    """Return whether a connection to the address stays on this machine, as one to 0.0.0.0 does too."""
    return address.is_loopback or address.is_unspecified


def objection(address: Address, *, is_own_port: bool, is_named: bool) -> str | None:
    """Return why the address must not be connected to, or None if it may be.

    `is_own_port` says that the proxy itself listens there, and `is_named` that the operator has opened it for this.
    """
    final = IPv4Address(address.packed[-4:]) if address in _NAT64 else address
    if final.is_link_local or final in _METADATA:
        return "it is a link-local or metadata address"
    if is_own_port:
        return "it is one of the proxy's own ports"
    if leads_to_loopback(address) and not is_named:
        return "it is on the proxy's loopback, and neither pxcache_hosts nor pxcache_relay_hosts names that port"
    return None
