"""Looks a name up once, and connects to an address that the gate has checked."""

import asyncio
import base64
import os
import socket
import ssl
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from urllib.parse import urlsplit

from policies.addresses import unwrap
from policies.errors import Code, ExeatError, Refusal
from policies.hosts import Endpoint, HostPattern, is_address, parse_endpoint
from sidecar.config import Limits, UpstreamConfig
from sidecar.gate.ends import Route
from sidecar.gate.messages import ReplyHead
from sidecar.handshakes import read_reply_head
from sidecar.stream import Stream
from tokenizer.config import binds
from tokenizer.secret import Secret, unavailable
from tokenizer.store import SecretStore

DNS_SECONDS = 10  # for which an answer is reused
MAX_NAMES = 4096
MAX_CERTIFICATES = 64  # client certificates kept ready for use
NEXT_ADDRESS_SECONDS = 2  # before giving one address up for the next

_lookups = ThreadPoolExecutor(256, "dns")  # apart from the loop's own, which slow names could fill


class Dialler:
    """For one `upstream` configuration. `own` holds the addresses that this process listens on."""

    def __init__(
        self, config: UpstreamConfig, limits: Limits, secrets: SecretStore, own: set[Endpoint]
    ) -> None:
        self.config = config
        self._timeout = limits.connect_timeout
        self._secrets = secrets
        self._own = own
        self._bypass = (
            [HostPattern.parse(host) for host in config.proxy.bypass] if config.proxy else []
        )
        self._answers: dict[str, tuple[float, Sequence[str]]] = {}
        self._pending: dict[str, asyncio.Future[Sequence[str]]] = {}
        self._identities: dict[tuple[Secret, bool], ssl.SSLContext] = {}
        self._ca = _read_certificates(config.ca_file)
        self._proxy_ca = _read_certificates(config.proxy.ca_file if config.proxy else None)

    # Names.

    def known(self, endpoint: Endpoint) -> Sequence[str] | None:
        host = endpoint.host
        if fixed := self.config.hosts.get(host):
            return fixed
        if (answer := self._answers.get(host)) and answer[0] > time.monotonic():
            return answer[1]
        return (host,) if is_address(host) or self.leaves_to_proxy(endpoint) else None

    def leaves_to_proxy(self, endpoint: Endpoint) -> bool:
        """Whether the corporate proxy, and not the sidecar, looks this name up."""
        proxy = self.config.proxy
        return bool(proxy and proxy.resolves and self._proxied(endpoint)) and not is_address(
            endpoint.host
        )

    async def resolve(
        self, endpoint: Endpoint, turns: asyncio.Semaphore | None = None
    ) -> Sequence[str]:
        """A new lookup takes one of the asker's `turns`, so that its slow names stall no other."""
        host = endpoint.host
        try:
            async with asyncio.timeout(self._timeout):
                if turns and host not in self._pending:
                    await turns.acquire()
                    # Not when the asker gives up, since the thread is still taken then.
                    self._lookup(host).add_done_callback(lambda _: turns.release())
                addresses = await asyncio.shield(self._lookup(host))
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", None) or "no answer"
            raise Refusal(Code.DNS_FAILED, f"could not resolve {host}: {why}") from None
        if len(self._answers) >= MAX_NAMES:
            self._answers.clear()
        self._answers[host] = (time.monotonic() + DNS_SECONDS, addresses)
        return addresses

    def _lookup(self, host: str) -> asyncio.Future[Sequence[str]]:
        if host not in self._pending:
            work = partial(_look_up_by, time.monotonic() + self._timeout, host)
            lookup = asyncio.get_running_loop().run_in_executor(_lookups, work)
            lookup.add_done_callback(lambda _: self._pending.pop(host).exception())
            self._pending[host] = lookup
        return self._pending[host]

    def refuse_own(self, addresses: Sequence[str], port: int) -> None:
        for listener in self._own:
            if listener.port == port and any(_reaches(each, listener.host) for each in addresses):
                raise Refusal(Code.SELF_DIAL, "that address is the sidecar's own")

    # Connections.

    async def dial(
        self, route: Route, alpn: Sequence[str] = (), session: ssl.SSLSession | None = None
    ) -> tuple[Stream, str]:
        """A connection, its certificate verified if the route has TLS, and the address reached."""
        stream = None
        try:
            async with asyncio.timeout(self._timeout):
                stream, address = await self._first_to_answer(route)
                if route.tls:
                    await self._start_tls(stream, route, alpn, session)
            return stream, address
        except BaseException as error:
            if stream:
                stream.abort()
            if isinstance(error, OSError):
                raise _failure(str(route.endpoint), error) from None
            raise

    async def secure(self, stream: Stream, route: Route, alpn: Sequence[str] = ()) -> None:
        """Verified TLS on a connection that began without it, as PostgreSQL's does."""
        try:
            async with asyncio.timeout(self._timeout):
                await self._start_tls(stream, route, alpn, None)
        except OSError as error:
            raise _failure(str(route.endpoint), error) from None

    async def _start_tls(
        self, stream: Stream, route: Route, alpn: Sequence[str], session: ssl.SSLSession | None
    ) -> None:
        proxied = self._proxied(route.endpoint)
        if route.certificate:
            context, session = await self._identity(route.certificate, proxied), None
        else:
            context = self._proxied_tls if proxied else self._tls
        context.set_alpn_protocols(alpn)  # copied before anything else can run
        await stream.start_tls(context, server_hostname=route.endpoint.host, session=session)

    async def _identity(self, certificate: Secret, proxied: bool) -> ssl.SSLContext:
        """A context of its own, so that no other connection can show this certificate."""
        if not (context := self._identities.get((certificate, proxied))):
            roots = self._ca + self._proxy_ca if proxied else self._ca
            context = await asyncio.to_thread(_identity_context, roots, certificate)
            if len(self._identities) >= MAX_CERTIFICATES:
                self._identities.clear()
            self._identities[certificate, proxied] = context
        return context

    async def _first_to_answer(self, route: Route) -> tuple[Stream, str]:
        connect = self._through_proxy if self._proxied(route.endpoint) else connect_to
        *others, last = route.addresses
        for address in others:
            try:
                async with asyncio.timeout(NEXT_ADDRESS_SECONDS):
                    return await connect(Endpoint(address, route.endpoint.port)), address
            except OSError:
                continue
        return await connect(Endpoint(last, route.endpoint.port)), last

    def _proxied(self, endpoint: Endpoint) -> bool:
        return self.config.proxy is not None and not any(
            pattern.matches(endpoint.host) and pattern.port in (None, endpoint.port)
            for pattern in self._bypass
        )

    async def _through_proxy(self, target: Endpoint) -> Stream:
        assert self.config.proxy
        url = urlsplit(self.config.proxy.url)
        proxy = parse_endpoint(url.netloc)
        request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n".encode()
        if name := self.config.proxy.credentials:
            secret = await self._secrets.get(name)
            if secret.hosts is not None and not binds(secret.hosts, proxy):
                raise unavailable(f"secret {name} is not sealed for the corporate proxy")
            login = base64.b64encode(secret.reveal())
            request += b"Proxy-Authorization: Basic %b\r\n" % login
        stream = None
        try:
            address = self.config.hosts.get(proxy.host, proxy)[0]
            stream = await connect_to(Endpoint(address, proxy.port))
            if url.scheme == "https":
                self._proxied_tls.set_alpn_protocols(["http/1.1"])
                await stream.start_tls(self._proxied_tls, server_hostname=proxy.host)
                stream = stream.nested()
            stream.write(request + b"\r\n")
            _check_tunnel(await read_reply_head(stream), target)
            return stream
        except BaseException as error:
            if stream:
                stream.abort()
            if isinstance(error, OSError):
                raise _failure(f"the corporate proxy {proxy}", error) from None
            raise

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return _client_context(self._ca)

    @cached_property
    def _proxied_tls(self) -> ssl.SSLContext:
        return _client_context(self._ca + self._proxy_ca)


def _look_up_by(deadline: float, host: str) -> Sequence[str]:
    """One that has waited out its time for a thread gives way, or slow names would pile up."""
    if time.monotonic() > deadline:
        raise TimeoutError
    return look_up(host)


def look_up(host: str) -> Sequence[str]:
    answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    return list(dict.fromkeys(str(answer[4][0]) for answer in answers))


async def connect_to(address: Endpoint) -> Stream:
    _, stream = await asyncio.get_running_loop().create_connection(Stream, *address)
    return stream


def _check_tunnel(reply: ReplyHead, target: Endpoint) -> None:
    if reply.status // 100 != 2:
        raise Refusal(
            Code.UPSTREAM_UNREACHABLE,
            f"the corporate proxy answered {reply.status} to CONNECT {target}",
            "the operator should check upstream.proxy."
            + ("credentials" if reply.status == 407 else "resolves, and the proxy's own rules"),
        )


def _reaches(address: str, listening_on: str) -> bool:
    if not is_address(address):
        return False
    target, listener = unwrap(address), unwrap(listening_on)
    if not listener.is_unspecified:
        return target == listener
    try:  # only an address of this machine can be bound
        with socket.socket(socket.AF_INET6 if target.version == 6 else socket.AF_INET) as probe:
            probe.bind((str(target), 0))
    except OSError:
        return False
    return True


def _read_certificates(path: Path | None) -> str:
    if path is None:
        return ""
    try:
        text = path.read_bytes().decode("ascii", errors="ignore")
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=text)
    except (ssl.SSLError, ValueError):
        raise ExeatError(f"{path} holds no certificate", "give a CA's certificate as PEM") from None
    except OSError as error:
        raise ExeatError(f"can't read the CA file {path}: {error.strerror}") from None
    return text + "\n"


def _client_context(certificates: str) -> ssl.SSLContext:
    # Not create_default_context: it obeys SSLKEYLOGFILE, and those keys would open every secret.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    context.load_default_certs()
    if certificates:
        context.load_verify_locations(cadata=certificates)
    return context


def _identity_context(roots: str, certificate: Secret) -> ssl.SSLContext:
    """`ssl` reads a key only by a file's name. A pipe has one, and leaves nothing on a disk."""
    context = _client_context(roots)
    with ExitStack() as stack:
        paths = []
        for field in ("certificate", "private_key"):
            reader, writer = os.pipe()
            stack.callback(os.close, reader)
            os.set_blocking(writer, False)
            with open(writer, "wb") as pipe:
                pipe.write(certificate.reveal(field))
            paths.append(f"/dev/fd/{reader}")
        context.load_cert_chain(paths[0], paths[1])
    return context


def _failure(peer: str, error: OSError) -> Refusal:
    if isinstance(error, ssl.SSLCertVerificationError):
        return Refusal(
            Code.UPSTREAM_TLS_FAILED,
            f"the certificate of {peer} is not trusted: {error.verify_message}",
            "for a private CA, the operator can set upstream.ca_file",
        )
    if isinstance(error, ssl.SSLError):
        return Refusal(Code.UPSTREAM_TLS_FAILED, f"TLS with {peer} failed: {error.reason}")
    if isinstance(error, TimeoutError):
        return Refusal(Code.UPSTREAM_TIMEOUT, f"{peer} did not answer in time")
    why = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or error
    return Refusal(Code.UPSTREAM_UNREACHABLE, f"could not connect to {peer}: {why}")
