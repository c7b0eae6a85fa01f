"""The certificate authority that sandboxes trust, and the leaves that it signs."""

import os
import ssl
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path
from typing import Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from policies.errors import ExeatError
from policies.hosts import is_address

DAY = 86400
CA_LIFE = 3650 * DAY
CA_RENEWAL = 365 * DAY  # a new one is made at start when less than this is left
LEAF_LIFE = 7 * DAY
LEAF_RENEWAL = DAY

_FILE = "ca-v1.pem"  # the key, then the certificate
_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, pem: bytes, clock: Callable[[], float] = time.time) -> None:
        key = serialization.load_pem_private_key(pem, None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise ValueError("the key is not an elliptic-curve key")
        self._key = key
        self._certificate = x509.load_pem_x509_certificate(pem)
        self._leaf_key = ec.generate_private_key(ec.SECP256R1())  # never stored
        self.clock = clock
        self.certificate_pem = self._certificate.public_bytes(_PEM)

    @classmethod
    def open(
        cls, folder: Path, clock: Callable[[], float] = time.time, *, name: str = _FILE
    ) -> Self:
        """The authority kept in `folder`, made on first use."""
        path = folder / name
        try:
            if not path.exists():
                _store(path, _new_authority(clock()), os.link)  # of two first uses, one wins
            authority = cls(path.read_bytes(), clock)
            if authority._certificate.not_valid_after_utc.timestamp() - clock() < CA_RENEWAL:
                _store(path, _new_authority(clock()), os.replace)
                authority = cls(path.read_bytes(), clock)
        except OSError as error:
            raise ExeatError(f"can't keep the CA in {folder}: {error.strerror}") from None
        except ValueError:
            raise ExeatError(f"{path} is damaged", "delete it, and a new CA is made") from None
        return authority

    def server_context(self, host: str, *aliases: str) -> ssl.SSLContext:
        """A context with a new leaf for `host`, good for `LEAF_LIFE`."""
        names = [
            x509.IPAddress(ip_address(each)) if is_address(each) else x509.DNSName(each)
            for each in (host, *aliases)
        ]
        leaf = (
            _draft(host[:64], self._leaf_key, self.clock(), LEAF_LIFE, authority=False)
            .issuer_name(self._certificate.subject)
            .add_extension(x509.SubjectAlternativeName(names), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(self._key_id(), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 1
        with _as_file(_private_pem(self._leaf_key) + leaf.public_bytes(_PEM)) as path:
            context.load_cert_chain(path)
        return context

    def _key_id(self) -> x509.AuthorityKeyIdentifier:
        """As the certificate spells it: other tools' CAs derive it in other ways (RFC 7093)."""
        with suppress(x509.ExtensionNotFound):
            own = self._certificate.extensions.get_extension_for_class(x509.SubjectKeyIdentifier)
            return x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own.value)
        return x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())


def _new_authority(now: float) -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    name = f"exeat sandbox CA {os.urandom(4).hex()}"
    draft = _draft(name, key, now, CA_LIFE, authority=True).issuer_name(_name(name))
    return _private_pem(key) + draft.sign(key, hashes.SHA256()).public_bytes(_PEM)


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, now: float, life: int, *, authority: bool
) -> x509.CertificateBuilder:
    """With every extension that strict verifiers, such as Python 3.13's, ask for."""
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.fromtimestamp(now - DAY, UTC))  # a guest's clock may lag
        .not_valid_after(datetime.fromtimestamp(now + life, UTC))
        .add_extension(x509.BasicConstraints(authority, 0 if authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _private_pem(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _store(path: Path, pem: bytes, place: Callable[[str, Path], None]) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete_on_close=False) as draft:
        draft.write(pem)
        draft.flush()
        os.fsync(draft.fileno())
        with suppress(FileExistsError):
            place(draft.name, path)


@contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """`ssl` reads keys from files alone. On Linux this is in memory: a full disk is no bar."""
    if hasattr(os, "memfd_create"):
        with open(os.memfd_create("leaf"), "wb", buffering=0) as memory:
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}"
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            yield file.name
