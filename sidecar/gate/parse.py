"""Phase 2: one canonical reading of a request. Whatever could be taken in two ways is refused."""

import re
from dataclasses import dataclass
from typing import Self
from urllib.parse import unquote_plus

from policies.errors import Code, Refusal
from policies.hosts import Endpoint, is_address, parse_endpoint
from policies.paths import readings
from policies.questions import Git, Intent, Protocol, Question
from sidecar.entry import Entry
from sidecar.gate.messages import (
    HOP_BY_HOP,
    UPGRADE_TO_WEBSOCKET,
    Headers,
    Phrasing,
    RequestHead,
    tokens,
)
from tokenizer.draft import Carried
from tokenizer.scrub import scannable

MAX_HEADERS = 256
MAX_OVERRIDES = 4


def _spellings(*names: bytes) -> frozenset[bytes]:
    """CGI and its heirs read `-` and `_` alike, in any mixture."""
    found = set()
    for name in names:
        first, *rest = name.split(b"-")
        mixtures = [first]
        for word in rest:
            mixtures = [start + joint + word for start in mixtures for joint in (b"-", b"_")]
        found.update(mixtures)
    return frozenset(found)


_METHOD_OVERRIDES = _spellings(b"x-http-method-override", b"x-http-method", b"x-method-override")
_PATH_OVERRIDES = _spellings(b"x-original-url", b"x-rewrite-url")
_OVERRIDES = _METHOD_OVERRIDES | _PATH_OVERRIDES
_REWRITTEN = HOP_BY_HOP | {
    b"host",
    b"content-length",
    b"expect",
    b"http2-settings",
    b"sec-websocket-extensions",  # compressed frames could hide an echo
    b"accept-encoding",
    b"grpc-accept-encoding",
}
_NOTED = _REWRITTEN | _OVERRIDES | {b"content-encoding", b"proxy-tokenizer"}
NOT_TRAILERS = _NOTED | {b"authorization"}
_ABSOLUTE = re.compile(rb"(?i)(https?)://([^/?#]*)(.*)", re.DOTALL)
_METHOD = re.compile(r"[A-Z][A-Z_-]{0,31}")
_USUAL_METHODS = {name.encode(): (name,) for name in ("GET", "HEAD", "POST", "PUT", "PATCH")}
_NOT_IN_QUERY = re.compile(rb"[\x00-\x20\x7f#]")


@dataclass(slots=True)
class Request:
    """A request as it will be judged, recorded and, but for its placeholders, sent."""

    protocol: Protocol
    endpoint: Endpoint
    methods: tuple[str, ...]  # its own, then any that a header or parameter asks for instead
    path: str  # as sent
    readings: tuple[str, ...]
    query: bytes | None
    headers: Headers
    length: int | None
    size: int = 0  # of the head
    websocket: bool = False
    expects_continue: bool = False
    content_encoding: bytes = b""
    git: Git | None = None
    intent: Intent | None = None
    wording: Phrasing | None = None  # of a refusal, where the client would not show our JSON
    sealed: bool = False  # it has a Proxy-Tokenizer header
    carried: tuple[Carried, ...] = ()  # what those held
    body: bytes | None = None  # if it was searched for placeholders
    login: bytes = b""  # a tunnel's password, if its engine has read one

    @classmethod
    def unparsed(cls, entry: Entry, head: RequestHead | None) -> Self:
        """What can be recorded of a request that did not parse. It is never judged or sent."""
        method, path, endpoint = "", "", entry.target or Endpoint("", 0)
        if head:
            method = head.method.decode(errors="replace")
            # A query or the user part of a URL may hold a credential.
            path = re.sub(r"(?s)[?#].*|(?<=//)[^/]*@", "", head.target.decode(errors="replace"))
        protocol = entry.tunnel or ("https" if entry.tls else "http")
        return cls(protocol, endpoint, (method,), path, (path,), None, [], None)

    def header(self, name: bytes) -> list[bytes]:
        """The values of the header whose name, in lower case, is `name`."""
        return [value.strip() for each, value in self.headers if each.lower() == name]

    def question(self, secrets: tuple[str, ...], foreign: bool) -> Question:
        host, port = self.endpoint
        return Question(
            *(self.protocol, host, port, self.methods, self.readings),
            *(secrets, foreign, self.git, self.intent),
        )


def parse_request(head: RequestHead, max_head: int, entry: Entry | None = None) -> Request:
    """With no `entry`, the head must name its own destination by a full URL."""
    size = len(head.method) + len(head.target) + 14
    headers: Headers = [(b"", b"")]  # Host's place
    noted: dict[bytes, list[bytes]] = {}
    for header in head.headers:
        name = header[0].lower()
        size += len(name) + len(header[1]) + 4
        if name in _NOTED:
            noted.setdefault(name, []).append(header[1].strip())
            if name in _REWRITTEN:
                continue
        headers.append(header)
    if size > max_head or len(head.headers) > MAX_HEADERS:
        raise headers_too_large(max_head)

    tls, endpoint, target = _destination(entry, head.target, noted.pop(b"host", ()))
    headers[0] = (b"Host", endpoint.authority(443 if tls else 80).encode())
    raw_path, mark, query = target.partition(b"?")
    path = raw_path.decode(errors="surrogateescape")
    request = Request(
        "https" if tls else "http",
        endpoint,
        _USUAL_METHODS.get(head.method) or (_method(head.method.decode("latin-1")),),
        path,
        readings(path),
        query if mark else None,
        headers,
        None if head.streamed else 0,
        size,
    )
    if query:
        _read_query(request, query)
    if noted:
        _rewrite_headers(request, noted)
    return request


def parse_tunnel(entry: Entry, login: bytes = b"") -> Request:
    assert entry.tunnel and entry.target
    host = entry.target.host
    # With no server name, a shared front end would be free to go by the hidden Host header.
    if entry.tunnel == "tls" and entry.server_name != (None if is_address(host) else host):
        raise _mismatch("the TLS server name", entry.server_name or "no host", entry.target)
    return Request(entry.tunnel, entry.target, ("",), "", ("",), None, [], None, login=login)


def query_names(query: bytes) -> list[str]:
    """For the record. A parameter with no `=` may be all value, so it is left out."""
    pairs = (pair.partition(b"=") for pair in query.split(b"&"))
    return [name.decode(errors="replace") for name, equals, _ in pairs if equals]


def headers_too_large(max_head: int) -> Refusal:
    return Refusal(
        Code.HEADERS_TOO_LARGE,
        f"a request's head may have {MAX_HEADERS} headers and {max_head} bytes",
        "the operator can raise limits.header_bytes",
    )


def _destination(
    entry: Entry | None, target: bytes, hosts: list[bytes] | tuple[()]
) -> tuple[bool, Endpoint, bytes]:
    """The CONNECT target, SNI, URL and Host must all agree: a CDN routes by whichever it likes."""
    tls, endpoint = (entry.tls, entry.target) if entry else (False, None)
    if target[:1] != b"/":
        url = _ABSOLUTE.fullmatch(target)
        if not url:
            raise _malformed("the request's target is neither a path nor an http(s) URL")
        if endpoint and tls != (len(url[1]) == 5):
            raise Refusal(Code.HOST_MISMATCH, "the URL's scheme is not that of its connection")
        tls = len(url[1]) == 5
        named = parse_endpoint(url[2].decode(errors="replace"), 443 if tls else 80)
        if endpoint and named != endpoint:
            raise _mismatch("the URL", named, endpoint)
        endpoint, target = named, url[3] if url[3][:1] == b"/" else b"/" + url[3]
    elif endpoint is None:
        raise _malformed("this is a proxy, so it needs a full URL", "set HTTPS_PROXY to reach it")
    elif not hosts:
        raise _malformed("the request has no Host header")

    if len(hosts) > 1:
        raise _malformed("the request has more than one Host")
    if hosts:
        # Some clients leave the port out. The Host that is sent is written from the endpoint.
        named = parse_endpoint(hosts[0].decode(errors="replace"), endpoint.port)
        if named != endpoint:
            raise _mismatch("Host", named, endpoint)
    if entry and entry.server_name not in (None, endpoint.host):
        raise _mismatch("the TLS server name", entry.server_name, endpoint)
    return tls, endpoint, target


def _read_query(request: Request, query: bytes) -> None:
    if _NOT_IN_QUERY.search(query):
        raise _malformed("the query holds a space, a control byte or a fragment")
    if b"%" in query or b"method" in query.lower():
        for pair in re.split("[&;]", query.decode("latin-1")):
            name, _, value = pair.partition("=")
            # PHP reads a dot in a parameter's name as an underscore.
            if unquote_plus(name).strip().lower() in ("_method", ".method") and value:
                _also_method(request, unquote_plus(value))


def _rewrite_headers(request: Request, noted: dict[bytes, list[bytes]]) -> None:
    """Write afresh the headers that concern this hop, the framing or what can be scanned."""

    def joined(name: bytes) -> bytes:
        return b", ".join(noted[name]) if name in noted else b""

    options = tokens(joined(b"connection")) if b"connection" in noted else []
    if options and (named := set(options) - _REWRITTEN - {b"close"}):
        request.headers = [each for each in request.headers if each[0].lower() not in named]
    headers = request.headers

    if b"transfer-encoding" in noted:
        if joined(b"transfer-encoding").lower() != b"chunked" or b"content-length" in noted:
            raise _malformed("the body's framing is ambiguous: use one length, or chunked alone")
        request.length = None
    elif b"content-length" in noted:
        length = joined(b"content-length")
        if not length.isdigit() or len(length) > 18:
            raise _malformed("Content-Length must be one number")
        request.length = int(length)
        headers.append((b"Content-Length", b"%d" % request.length))

    if b"accept-encoding" in noted:
        headers.append((b"Accept-Encoding", scannable(joined(b"accept-encoding"))))
    if b"te" in noted and b"trailers" in tokens(joined(b"te")):
        headers.append((b"TE", b"trailers"))
    if b"upgrade" in options and tokens(joined(b"upgrade")) == [b"websocket"]:
        if request.methods[0] != "GET" or request.length != 0:
            raise _malformed("a WebSocket handshake is a GET with no body")
        request.websocket = True
        headers += UPGRADE_TO_WEBSOCKET
    request.expects_continue = joined(b"expect").lower() == b"100-continue"
    request.sealed = b"proxy-tokenizer" in noted
    request.content_encoding = joined(b"content-encoding")

    for name in _OVERRIDES.intersection(noted):
        if len(noted[name]) > 1:
            raise _malformed(f"the request has more than one {name.decode()}")
        value = noted[name][0].decode(errors="surrogateescape")
        if name in _METHOD_OVERRIDES:
            _also_method(request, value)
        else:
            others = readings(value.partition("?")[0])
            request.readings = tuple(dict.fromkeys(request.readings + others))


def _also_method(request: Request, text: str) -> None:
    request.methods = tuple(dict.fromkeys((*request.methods, _method(text.strip().upper()))))
    if len(request.methods) > MAX_OVERRIDES:
        raise _malformed("the request names too many methods")


def _method(text: str) -> str:
    if not _METHOD.fullmatch(text):
        raise _malformed(f"{text[:40]!r} is not a method")
    if text == "CONNECT":
        raise _malformed("CONNECT must be the first request on a connection to the proxy")
    return text


def _malformed(reason: str, hint: str = "") -> Refusal:
    return Refusal(Code.MALFORMED_REQUEST, reason, hint)


def _mismatch(what: str, named: object, endpoint: Endpoint) -> Refusal:
    return Refusal(
        Code.HOST_MISMATCH,
        f"{what} names {named}, but the connection is to {endpoint}",
        "open a connection of its own to each host",
    )
