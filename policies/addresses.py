"""Which addresses a request may be sent to."""

from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

type Address = IPv4Address | IPv6Address

# Listed here, and not left to `is_global`, whose answers differ between Python releases.
_NOT_PUBLIC = tuple(
    map(
        ip_network,
        """
        0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 169.254.0.0/16 172.16.0.0/12 192.0.0.0/24
        192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 203.0.113.0/24
        224.0.0.0/3
        ::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 3fff::/20
        """.split(),  # noqa: SIM905
    )
)

# Cloud metadata and credential services. A wide range never grants one by accident.
_METADATA = frozenset(
    map(
        ip_address,
        """
        169.254.169.254 169.254.170.2 169.254.170.23 168.63.129.16 100.100.100.200 192.0.0.192
        fd00:ec2::254 fd00:ec2::23 fd20:ce::254
        """.split(),  # noqa: SIM905
    )
)

# IPv4-mapped, IPv4-translated and NAT64: the last four bytes are where the packet ends up.
_WRAPPERS = tuple(map(ip_network, ("::ffff:0:0/96", "::ffff:0:0:0/96", "64:ff9b::/96")))


def unwrap(text: str) -> Address:
    """The address, or the IPv4 address that it carries."""
    address = ip_address(text.partition("%")[0])
    if isinstance(address, IPv4Address):
        return address
    if any(address in wrapper for wrapper in _WRAPPERS):
        return IPv4Address(address.packed[-4:])
    return address.sixtofour or address


def is_public(text: str) -> bool:
    address = unwrap(text)
    return address not in _METADATA and not any(address in each for each in _NOT_PUBLIC)


@lru_cache(maxsize=4096)
def permitted(text: str, ranges: tuple[tuple[str, ...], ...]) -> bool:
    """Public, or inside one range from each group that the policy returned."""
    if is_public(text):
        return True
    address = unwrap(text)
    if address.is_unspecified or not ranges:  # Linux reads 0.0.0.0 as this machine
        return False
    return all(
        any(
            address in network and (network.num_addresses == 1 or address not in _METADATA)
            for network in map(ip_network, group)
        )
        for group in ranges
    )
