"""The classifier alone: nothing here opens a socket."""

from ipaddress import IPv4Address, IPv6Address

import pytest

from policies.addresses import is_public, permitted

NOT_PUBLIC = """
    0.0.0.0 10.0.0.1 100.64.0.0 100.127.255.255 127.255.255.254 169.254.169.254 172.16.0.0
    172.31.255.255 192.0.0.192 192.168.1.1 198.18.0.1 198.19.255.255 224.0.0.1 255.255.255.255
    168.63.129.16 :: ::1 ::10.0.0.1 fe80::1%eth0 fec0::1 fd00:ec2::254 ff02::1 2001::1 2001:db8::1
    64:ff9b:1::1
"""
PUBLIC = "1.1.1.1 9.255.255.255 11.0.0.0 100.128.0.0 172.15.255.255 172.32.0.0 2606:4700::1111"


def disguises(text):
    """The IPv6 addresses that lead to an IPv4 one."""
    if ":" in text:
        return []
    six_to_four = IPv6Address(b"\x20\x02" + IPv4Address(text).packed + bytes(10))
    return [f"::ffff:{text}", f"::ffff:0:{text}", f"64:ff9b::{text}", str(six_to_four)]


@pytest.mark.parametrize("text", NOT_PUBLIC.split())
def test_not_public_in_any_disguise(text):
    for address in (text, *disguises(text)):
        assert not is_public(address)
        assert not permitted(address, ())
        assert not permitted(address, ((),))


@pytest.mark.parametrize("text", PUBLIC.split())
def test_public_needs_no_range(text):
    assert all(permitted(address, ((),)) for address in (text, *disguises(text)))


def test_an_address_must_be_in_a_range_of_every_group():
    ranges = (("10.0.0.0/8", "fd00::/8"), ("10.20.0.0/16",))
    assert permitted("10.20.0.7", ranges)
    assert permitted("::ffff:10.20.0.7", ranges)
    assert not permitted("10.21.0.7", ranges)
    assert not permitted("fd00::1", ranges)
    assert not permitted("10.20.0.7", (*ranges, ()))


@pytest.mark.parametrize("address", ["169.254.169.254", "100.100.100.200", "fd00:ec2::254"])
def test_a_metadata_service_is_granted_only_by_name(address):
    assert not permitted(address, (("0.0.0.0/0", "::/0"),))
    assert permitted(address, ((address,),))


def test_the_unspecified_address_is_never_granted():
    assert not permitted("0.0.0.0", (("0.0.0.0/32", "0.0.0.0/0"),))
    assert not permitted("::", (("::/128",),))
