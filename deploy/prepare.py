"""The steps that a trial fleet needs as it starts. Each may be run again.

prepare.py secrets FOLDER        make passwords, keys and certificates, in a folder for each service
prepare.py vault FOLDER URL      store the sample secret, and give the brokers a token to read it
prepare.py gateway FOLDER URL    enrol the gateway
"""

import ipaddress
import secrets
import sys
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import hvac
import requests
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from hvac.exceptions import VaultError

from exeat.office.client import BrokerClient
from exeat.service.keys import make_missing
from policies.errors import ExeatError

READ_ONLY = 'path "secret/data/agents/*" { capabilities = ["read"] }'
CERTIFIED = {"broker": "broker", "sample": "api.example.test"}  # by folder


def make_secrets(root: Path) -> None:
    if (root / "desk/admin.token").exists():  # which is written last
        return
    admin, redis, postgres, vault, api = (secrets.token_hex(24) for _ in range(5))
    files = _certificates() | {
        "vault/root.token": vault,
        "redis/redis.conf": f'requirepass {redis}\nsave ""\n',
        "postgres/password": postgres,
        "sample/api.token": api,
        "broker/redis.password": redis,
        "broker/postgres.password": postgres,
        "broker/admin.token": admin,
        "desk/admin.token": admin,
    }
    make_missing(keys := root / "broker/keys")
    keys.chmod(0o755)
    files = {f"broker/keys/{key.name}": key.read_text() for key in keys.iterdir()} | files
    for name, text in files.items():
        _write(root / name, text)


def seed_vault(root: Path, url: str) -> None:
    session = requests.Session()
    session.trust_env = False  # or a proxy would see the root token
    vault = hvac.Client(url, (root / "vault/root.token").read_text(), session=session, timeout=10)
    deadline = time.monotonic() + 120
    while True:
        try:
            vault.secrets.kv.v2.create_or_update_secret(
                "agents/sample", {"token": (root / "sample/api.token").read_text()}
            )
            break
        except (OSError, VaultError) as error:
            if time.monotonic() > deadline:
                sys.exit(f"Vault did not start: {error}")
            time.sleep(0.1)
    vault.sys.create_or_update_policy("exeat", READ_ONLY)
    made = vault.auth.token.create(policies=["exeat"], no_default_policy=True, ttl="768h")
    _write(root / "broker/vault.token", made["auth"]["client_token"])


def enrol_gateway(root: Path, url: str) -> None:
    client = BrokerClient(url, (root / "desk/admin.token").read_text(), root / "desk/ca.pem")
    if not (file := root / "gateway/enrolment.token").exists():
        order = {"name": "gateway", "enrolment": True, "teams": ["*"], "ttl": 365 * 86_400}
        _write(file, client.post("/v1/tokens", dict, order)["token"])


def _certificates() -> dict[str, str]:
    """The CA's key is thrown away, so trusting it trusts these two servers and no others."""
    ca_key = ec.generate_private_key(ec.SECP256R1())
    signing = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    ca = _signed("exeat tour", ca_key, ca_key, x509.BasicConstraints(True, 0), signing)
    files = {f"{folder}/ca.pem": ca for folder in ("desk", "gateway", *CERTIFIED)}
    for folder, name in CERTIFIED.items():
        key, loopback = ec.generate_private_key(ec.SECP256R1()), ipaddress.ip_address("127.0.0.1")
        names = [x509.DNSName(name), x509.DNSName("localhost"), x509.IPAddress(loopback)]
        serving = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH])
        leaf = _signed(name, key, ca_key, x509.SubjectAlternativeName(names), serving)
        files[f"{folder}/tls.pem"] = leaf
        files[f"{folder}/tls.key"] = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        ).decode()
    return files


def _signed(
    name: str,
    key: ec.EllipticCurvePrivateKey,
    ca_key: ec.EllipticCurvePrivateKey,
    *extensions: x509.ExtensionType,
) -> str:
    subject, issuer = (
        x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, each)]) for each in (name, "exeat tour")
    )
    now, public = datetime.now(UTC), key.public_key()
    span = now - timedelta(hours=1), now + timedelta(days=365)
    builder = x509.CertificateBuilder(issuer, subject, public, x509.random_serial_number(), *span)
    for extension in (
        x509.SubjectKeyIdentifier.from_public_key(public),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
        *extensions,
    ):
        critical = isinstance(extension, x509.BasicConstraints | x509.KeyUsage)
        builder = builder.add_extension(extension, critical)
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM).decode()


def _write(path: Path, text: str) -> None:
    """Each image has a user of its own. What guards a file is who mounts its volume."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o644)


if __name__ == "__main__":
    try:
        match sys.argv[1:]:
            case ["secrets", folder]:
                make_secrets(Path(folder))
            case ["vault", folder, url]:
                seed_vault(Path(folder), url)
            case ["gateway", folder, url]:
                enrol_gateway(Path(folder), url)
            case _:
                sys.exit(__doc__)
    except ExeatError as error:
        sys.exit(str(error))
