"""A certificate that the sidecar shows to the upstream. The sandbox has no part in that TLS."""

import re
from typing import Annotated, ClassVar

from pydantic import Field

from tokenizer.config import HeaderNames, SecretConfig, Variable
from tokenizer.context import Context
from tokenizer.draft import Draft
from tokenizer.material import Material
from tokenizer.secret import Secret, unavailable

_CERTIFICATE = re.compile(rb"(?s)-----BEGIN CERTIFICATE-----.*?-----END CERTIFICATE-----")


class ClientCertificate(SecretConfig):
    """Its source is PEM with the chain and the key, or has the fields of Vault's PKI engine."""

    ambient: ClassVar[bool] = True
    public: ClassVar[tuple[str, ...]] = ("certificate",)

    env: Variable = ""
    headers: Annotated[HeaderNames, Field(max_length=0)] = ()

    def derive(self, material: Material, context: Context) -> Material:
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization as pem

        text = material.value
        if material.fields or text.lstrip().startswith(b"{"):
            parts = material.field("certificate"), material.field("issuing_ca", b"")
            text = b"\n".join([*parts, material.field("private_key")])
        chain = b"\n".join(_CERTIFICATE.findall(text))
        try:
            key = pem.load_pem_private_key(text, None)
            leaf = x509.load_pem_x509_certificates(chain)[0]
        except (ValueError, TypeError):
            raise unavailable(
                "it is not a certificate with its key",
                "store the certificate, any intermediates and an unencrypted key, as PEM",
            ) from None
        if leaf.public_key() != key.public_key():
            raise unavailable("its key is not that of its first certificate")
        plain = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
        return Material(fields={"certificate": chain, "private_key": plain})

    async def apply(self, secret: Secret, draft: Draft) -> None:
        draft.certificate = secret
