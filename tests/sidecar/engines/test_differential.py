"""The same generated requests through both engines: the same decisions, the same bytes upstream."""

import random

import pytest

from tests.support.upstream import chunked_reply, reply
from tests.support.wire import chunk

CASES = 150  # for each seed
PLACEHOLDER = b"<placeholder>"  # each sidecar has its own

METHODS = [b"GET", b"GET", b"HEAD", b"POST", b"PUT", b"PATCH", b"DELETE", b"OPTIONS", b"TRACE"]
SEGMENTS = [b"a", b"repos", b"private", b"@s%2fp", b"x.json", b"~u", b"a;v=1", b"%C3%A9", b"{a}|b"]
ODD_SEGMENTS = [b"..", b"%2e%2e", b"", b"PRIVATE", b"%70rivate", b"a\\b", b"%00", b"%", b"\xc3\xa9"]
QUERIES = [b"?", b"?a=1&b", b"?_method=DELETE", b"?q=a%20b", b"?q=" + PLACEHOLDER, b"?a#b"]
HEADERS = [
    b"Authorization: Bearer " + PLACEHOLDER,
    b"authorization: token " + PLACEHOLDER,
    b"Authorization: Bearer somebody-elses-key",
    b"Accept: */*",
    b"Accept-Encoding: gzip, compress, br",
    b"Cookie: a=1",
    b"Cookie: b=2",
    b"Connection: close",
    b"Connection: keep-alive, X-Hop\r\nX-Hop: 1",
    b"Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk",
    b"TE: trailers, deflate",
    b"X-HTTP-Method-Override: DELETE",
    b"X-Original-URL: /private/a",
    b"X-Empty:",
    b"X-Spaced: \t a  b",
    b"X-Spaced: a \t",
    b"X-Latin: caf\xe9",
    b"X-Long: " + b"a" * 20_000,
]
ODD_HEADERS = [
    b"Host: h2.test",
    b"Content-Length: 3",
    b"Content-Length: -1",
    b"Content-Length: 1, 1",
    b"Content-Length:",
    b"Transfer-Encoding: gzip",
    b"Transfer-Encoding: gzip, chunked",
    b"Transfer-Encoding: chunked, identity",
    b"Transfer-Encoding : chunked",
    b"Transfer-Encoding:\x0bchunked",
    b"X-Folded: a\r\n b",
    b"X-Bare: a\nX-More: b",
    b"X-Bare: a\rX-More: b",
    b"X-Nul: a\0b",
    b"X(Name): a",
    b": no name",
    b"no colon",
    b"X-Huge: " + b"a" * 70_000,
]
VERSIONS = [b"HTTP/1.0", b"HTTP/1.2", b"HTTP/2.0", b"http/1.1", b"HTTP/1.1 "]


def generate(chance, site):
    """A whole request. About half are sound."""

    def sometimes(odd, usual, rate=0.08):
        return chance.choice(odd) if chance.random() < rate else usual

    host = site.authority.encode()
    segments = [
        sometimes(ODD_SEGMENTS, chance.choice(SEGMENTS)) for _ in range(chance.randrange(4))
    ]
    origin = sometimes([b"https://" + host, b"HTTPS://" + host, b"http://" + host], b"")
    target = origin + b"/" + b"/".join(segments) + sometimes(QUERIES, b"", 0.3)
    method = sometimes([b"get", b"CONNECT", b"G\0T"], chance.choice(METHODS), 0.02)
    named = sometimes([host.upper(), b"h1.test.", b"h2.test", b"h1.test:1", b"a@" + host], host)
    lines = [b"Host: " + named, *chance.sample(HEADERS, chance.randrange(5))]

    body, pieces = b"", [chance.randbytes(chance.choice([1, 50, 20_000])) for _ in range(3)]
    if (odd := sometimes(ODD_HEADERS, None, 0.15)) or chance.random() < 0.2:
        lines += [b"Content-Length: %d" % len(body := b"".join(pieces)), *([odd] if odd else [])]
    elif chance.random() < 0.25:
        lines.append(b"Transfer-Encoding: " + chance.choice([b"chunked", b"Chunked"]))
        body = sometimes([b"1;ext=1\r\na\r\n"], b"", 0.3) + b"".join(map(chunk, pieces))
        body += b"0\r\n\r\n"
    chance.shuffle(lines)
    first = b" ".join([method, target, sometimes(VERSIONS, b"HTTP/1.1", 0.05)])
    return b"\r\n".join([first, *lines, b"", body])


def echo(request, wire):
    if request.method == "HEAD":
        return reply()
    return chunked_reply([b"%d bytes\n" % len(request.body)])


def outcome(bed, sidecar, text):
    """Where chunks end depends on the network, so a body is compared without its framing."""
    bed.h1.requests.clear()
    placeholder = sidecar.env["TOKEN"].encode()
    with sidecar.tunnel(bed.h1) as wire:
        wire.send(text.replace(PLACEHOLDER, placeholder))
        answer = wire.read_head()
        if answer.status == 200 and not text.startswith(b"HEAD "):
            wire.read_body(answer, until_close=True)
    sent = [(r.head.replace(placeholder, PLACEHOLDER), r.body) for r in bed.h1.requests]
    return answer.status, answer["Exeat-Denied"], answer.body, sent


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_both_engines_decide_and_send_the_same(bed, seed):
    chance = random.Random(seed)
    engines = bed.serve("auto"), bed.serve("mitmproxy")
    bed.h1.answer = echo
    codes = []

    for _ in range(CASES):
        text = generate(chance, bed.h1)
        usual, mitmproxy = (outcome(bed, engine, text) for engine in engines)
        assert usual == mitmproxy, text[:600]
        codes.append(usual[1])

    assert codes.count(None) > CASES // 4
    assert {"denied_by_rule", "host_mismatch", "malformed_request"} <= set(codes)
