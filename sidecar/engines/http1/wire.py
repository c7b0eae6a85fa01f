"""HTTP/1.1 bodies, written afresh: no framing that a peer sent is ever passed on."""

from sidecar.gate.messages import End, header_block

CHUNKED = b"Transfer-Encoding: chunked\r\n"
CLOSE = b"Connection: close\r\n"

# Many servers skip the body of these, and would take it for a request that was never judged, with
# the next one's secret attached (RFC 9110 section 9.3.1). So such a body ends its connection.
USUALLY_BODILESS = frozenset({b"GET", b"HEAD", b"OPTIONS", b"TRACE", b"DELETE"})


def chunk(data: bytes, end: End) -> bytes:
    """RFC 9112 section 7.1."""
    out = b"%x\r\n%b\r\n" % (len(data), data) if data else b""
    if end is None:
        return out
    return out + (b"0\r\n%b\r\n\r\n" % header_block(end) if end else b"0\r\n\r\n")
