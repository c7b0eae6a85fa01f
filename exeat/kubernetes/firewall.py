"""The nftables rules of a pod in sidecar mode.

Its containers share one network namespace, so a packet's owner is all that tells the sidecar from
the workload.
"""

import shutil
import subprocess
from collections.abc import Iterable

from exeat.kubernetes.layout import ADMIN_PORT, DNS_PORT, TRANSPARENT_PORT
from policies.errors import ExeatError

PROTOCOLS = ("tcp", "udp", "sctp")

_RULES = """\
table inet exeat
delete table inet exeat
table inet exeat {{
    chain capture {{
        type nat hook output priority -100; policy accept;
        meta skuid {user} return
        oif lo return
        meta nfproto ipv4 udp dport 53 redirect to :{dns}
        meta nfproto ipv4 tcp dport 53 redirect to :{dns}
        meta nfproto ipv4 meta l4proto tcp redirect to :{transparent}
    }}
    chain output {{
        type filter hook output priority 0; policy drop;
        meta skuid {user} tcp sport {admin} ct mark set 1
        meta skuid {user} accept
        # While the sidecar restarts, its open port must not become a workload's way out.
        tcp sport {admin} tcp flags & (syn | rst) == 0 ct mark != 1 drop
        # Before any rule on connection state: conntrack remembers the sidecar's flows, and a
        # workload that took over the source port of one would pass for it.
        meta skuid != {user} goto workload
        # The rest has no owner: it is the kernel's, such as a handshake's or a closed socket's.
        oif lo accept
        meta l4proto {{ tcp, sctp }} ct state established accept
        ct direction reply ct state established accept
        icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert, mld2-listener-report }} accept
    }}
    chain workload {{
        tcp dport {admin} ct direction original reject with tcp reset
        oif lo accept
        ip daddr 127.0.0.1 ct status dnat accept
        ct direction reply ct state established accept
        meta l4proto tcp reject with tcp reset
        drop
    }}
    chain leaving {{
        type filter hook postrouting priority 0; policy accept;
        # A socket that is tied to an interface keeps to it even when redirected, which the chain
        # above can't see. The node would take the packet for one to its own loopback.
        ip daddr 127.0.0.0/8 oif != lo drop
    }}
    chain input {{
        type filter hook input priority 0; policy drop;
        iif lo accept
        ct state established,related accept
        icmpv6 type {{ nd-neighbor-solicit, nd-neighbor-advert, nd-router-advert }} accept
        meta nfproto ipv4 tcp dport {admin} accept
{inbound}    }}
    chain forward {{
        type filter hook forward priority 0; policy drop;
    }}
}}
"""


def rules(user: int, inbound: Iterable[tuple[str, int]]) -> str:
    """`inbound` is the protocol and port of each that the pod declares."""
    lines = (f"        meta nfproto ipv4 {name} dport {port} accept\n" for name, port in inbound)
    ports = {"dns": DNS_PORT, "transparent": TRANSPARENT_PORT, "admin": ADMIN_PORT}
    return _RULES.format(user=user, inbound="".join(lines), **ports)


def install(text: str) -> None:
    """All at once or not at all, and in place of any from an earlier start."""
    nft = shutil.which("nft") or shutil.which("nft", path="/usr/sbin:/sbin")
    if nft is None:
        raise ExeatError("nft is not installed", "use the image that exeat's Dockerfile builds")
    done = subprocess.run([nft, "-f", "-"], input=text, capture_output=True, text=True)
    if done.returncode:
        cause = done.stderr.strip().partition("\n")[0]
        raise ExeatError(
            f"the pod's rules could not be installed: {cause}",
            "this needs NET_ADMIN and Linux 5.2 or later; without them, use gateway mode",
        )
