"""A certificate authority for the servers that tests start.

ca = Ca(tmp_path)
Upstream(ca.server_context("api.test"))  # and in exeat.yaml, upstream.ca_file is ca.file
"""

import ipaddress
import secrets
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID


class Ca:
    """Its certificates pass strict X.509 checks."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        label = f"test-ca-{secrets.token_hex(4)}"
        self.file = self.folder / f"{label}.pem"
        self._name = _name(label)
        self._key = ec.generate_private_key(ec.SECP256R1())
        root = self._sign(self._name, self._key, 30, [(x509.BasicConstraints(True, 0), True)])
        self.file.write_bytes(root)

    def issue(self, *names, days=30):
        """The files of a certificate and its key. With negative `days`, it has expired."""
        key = ec.generate_private_key(ec.SECP256R1())
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        extensions = [
            (x509.SubjectAlternativeName(map(_alternative, names)), False),
            (x509.ExtendedKeyUsage(purposes), False),
        ]
        stem = self.folder / f"leaf-{secrets.token_hex(4)}"
        certificate_file, key_file = stem.with_suffix(".crt"), stem.with_suffix(".key")
        certificate_file.write_bytes(self._sign(_name(names[0]), key, days, extensions))
        key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
        return certificate_file, key_file

    def server_context(self, *names, days=30, alpn=("http/1.1",)):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*self.issue(*names, days=days))
        context.set_alpn_protocols(alpn)
        return context

    def client_context(self):
        return ssl.create_default_context(cafile=self.file)

    def _sign(self, subject, key, days, extensions):
        now, is_root = datetime.now(UTC), key is self._key
        usage = x509.KeyUsage(True, False, False, False, False, is_root, is_root, False, False)
        builder = (
            x509.CertificateBuilder(self._name, subject, key.public_key())
            .serial_number(x509.random_serial_number())
            .not_valid_before(now - timedelta(days=60))
            .not_valid_after(now + timedelta(days=days))
        )
        for extension, critical in [
            *extensions,
            (usage, True),
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False),
        ]:
            builder = builder.add_extension(extension, critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(Encoding.PEM)


def _name(text):
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative(name):
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)
