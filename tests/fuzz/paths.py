"""A path is refused, or its readings include whatever a server would make of it."""

import re
from urllib.parse import quote

from policies.errors import Refusal
from policies.paths import MAX_READINGS, fold, folded, readings
from tests.policies.servers import iis, nginx, tomcat

SEEDS = [
    *(b"/repos/acme/app", b"/a/%2e%2E/b", b"/a/..;x=1/b", b"/a%2Fb%5cc", b"//a/./b/", b"/%2561"),
    *(b"/a.%20\\b", b"/a%3Fb", b"/%c0%ae", b"/a%00", b"/%c%61", "/É".encode(), b"/\xff"),
]


def check(data):
    path = data.decode(errors="surrogateescape")
    try:
        found = readings(path)
    except Refusal as refusal:
        assert refusal.code.status == 400
        return
    assert 0 < len(found) == len(set(found)) <= MAX_READINGS
    assert all(re.fullmatch(r"/[!-~]*", reading) for reading in found)
    assert readings(found[0]) == found
    for server in (nginx, tomcat, iis):
        resource = server(quote(data, safe=bytes(range(128))))
        assert fold(quote(resource)) in folded(found), server.__name__
