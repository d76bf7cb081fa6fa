"""Which addresses the proxy may connect to for a tenant or a remote client. Nothing here touches the network."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

Address = IPv4Address | IPv6Address

_NAT64 = ip_network("64:ff9b::/96")
# Most clouds hand out a machine's credentials at a link-local address. AWS, Google, Alibaba and Azure also use these.
_METADATA = frozenset(map(ip_address, ("fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16")))


def parse_address(text: str) -> Address:
    """Return an address without its zone, and an IPv4 address as such even if it is written as IPv6."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv4Address):
        return address
    return address.ipv4_mapped or address


def leads_to_loopback(address: Address) -> bool:
    """Return whether a connection to the address stays on this machine, as one to 0.0.0.0 does too."""
    return address.is_loopback or address.is_unspecified


def objection(address: Address, *, is_own_port: bool, is_named: bool) -> str:
    """Return why the address must not be connected to, or "" if it may be.

    `is_own_port` says that the proxy itself listens there, and `is_named` that the operator has opened it for this.
    """
    final = IPv4Address(address.packed[-4:]) if address in _NAT64 else address
    if final.is_link_local or final in _METADATA:
        return "it is a link-local or metadata address"
    if is_own_port:
        return "it is one of the proxy's own ports"
    if leads_to_loopback(address) and not is_named:
        return "it is on the proxy's loopback, and neither pxcache_hosts nor pxcache_relay_hosts names that port"
    return ""
