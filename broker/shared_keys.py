"""The keys that a broker's replicas share, as plain PEM files in a folder that may be read-only."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from broker import keys
from broker.issuer_key import issuer_public_keys, issuer_signer
from policies.errors import ExeatError

CA = "gateway-ca"
NAMES = ("issuer", "journal", CA)

_PEM = serialization.Encoding.PEM


@dataclass(frozen=True, slots=True)
class SharedKeys:
    """Each is read when asked for, so a rotation needs no restart. Use it within `kept_in`."""

    home: Path

    @property
    def folder(self) -> Path:
        return keys.key_folder(self.home)

    @property
    def issuer(self) -> keys.Signer:
        return issuer_signer(self.home)

    @property
    def issuers(self) -> list[Ed25519PublicKey]:
        return issuer_public_keys(self.home)

    @property
    def journal(self) -> Ed25519PrivateKey:
        return keys.local_key(self.home, "journal")

    @property
    def journals(self) -> list[Ed25519PublicKey]:
        return keys.public_keys(self.home, "journal")

    @property
    def gateway_ca(self) -> bytes:
        """The key and then the certificate."""
        path = self.folder / f"{CA}.pem"
        try:
            pem = path.read_bytes()
            key = serialization.load_pem_private_key(pem, None)
            if key.public_key() == x509.load_pem_x509_certificate(pem).public_key():
                return pem
        except OSError as error:
            raise ExeatError(f"cannot use {path}: {error.strerror}") from None
        except (ValueError, TypeError, UnsupportedAlgorithm):
            pass
        raise ExeatError(f"{path} is not a private key with its certificate", "restore it")

    @property
    def gateway_certificates(self) -> list[bytes]:
        """The present one, and then those that it replaced."""
        pems = [self.gateway_ca, *(path.read_bytes() for path in keys.retired(self.folder, CA))]
        try:
            return [x509.load_pem_x509_certificate(pem).public_bytes(_PEM) for pem in pems]
        except ValueError:
            raise ExeatError(f"a retired {CA} in {self.folder} is damaged", "remove it") from None

    def fingerprints(self) -> dict[str, list[str]]:
        """By name, the present key's first."""
        issuers = [self.issuer.public_key(), *self.issuers]
        digests = (hashlib.sha256(pem).digest() for pem in self.gateway_certificates)
        return {
            "issuer": list(dict.fromkeys(map(keys.key_id, issuers))),
            "journal": list(map(keys.key_id, self.journals)),
            CA: list(map(keys.encode, digests)),
        }
