"""The address rule as a function. Nothing here opens a socket."""

import pytest

from pxcache_addon.proxy.hosts import objection, parse_address


def why_not(text, *, is_own_port=False, is_named=False):
    return objection(parse_address(text), is_own_port=is_own_port, is_named=is_named)


@pytest.mark.parametrize(
    "address",
    [
        *("169.254.0.0", "169.254.169.254", "169.254.255.255", "fe80::1", "fe80::1%eth0", "febf::1"),
        *("::ffff:169.254.169.254", "::ffff:a9fe:a9fe", "64:ff9b::169.254.169.254"),
        *("fd00:ec2::254", "fd20:ce::254", "100.100.100.200", "168.63.129.16"),
    ],
)
def test_link_local_and_metadata_addresses_are_refused_even_if_named(address):
    assert "link-local" in why_not(address, is_named=True)


@pytest.mark.parametrize("address", ["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "0.0.0.0", "::"])
def test_loopback_must_be_named(address):
    assert "loopback" in why_not(address)
    assert why_not(address, is_named=True) is None


@pytest.mark.parametrize("address", ["127.0.0.1", "192.0.2.7"])
def test_an_own_port_is_refused_even_if_named(address):
    assert "own ports" in why_not(address, is_own_port=True, is_named=True)


@pytest.mark.parametrize(
    "address", ["169.253.255.255", "169.255.0.0", "10.0.0.5", "192.0.2.7", "2001:db8::1", "64:ff9b::192.0.2.7"]
)
def test_other_addresses_are_allowed(address):
    assert why_not(address) is None
