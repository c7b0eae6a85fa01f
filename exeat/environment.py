"""The variables and files that make ordinary clients use the sidecar and trust its CA."""

import os
import re
import shlex
import shutil
import ssl
import subprocess
import tempfile
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from policies.errors import ExeatError
from policies.hosts import Endpoint
from tokenizer.config import SecretConfig

# Debian and Arch, Fedora, SUSE, Alpine and macOS.
SYSTEM_BUNDLES = (
    Path("/etc/ssl/certs/ca-certificates.crt"),
    Path("/etc/pki/tls/certs/ca-bundle.crt"),
    Path("/etc/ssl/ca-bundle.pem"),
    Path("/etc/ssl/cert.pem"),
)
OWN_HOSTS = ("localhost", "127.0.0.1", "::1")

_PROXY_VARIABLES = (
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"),
    *("YARN_HTTP_PROXY", "YARN_HTTPS_PROXY"),
)
_BUNDLE_VARIABLES = (
    "SSL_CERT_FILE",  # OpenSSL, and so wget, aiohttp and Ruby; also Go, httpx and uv
    "AWS_CA_BUNDLE",
    "BUNDLE_SSL_CA_CERT",
    "CARGO_HTTP_CAINFO",
    "CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE",
    "CONDA_SSL_VERIFY",
    "CURL_CA_BUNDLE",
    "DENO_CERT",
    "GIT_SSL_CAINFO",
    "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    "HEX_CACERTS_PATH",
    "HTTPLIB2_CA_CERTS",
    "NIX_SSL_CERT_FILE",
    "NODE_EXTRA_CA_CERTS",
    "PIP_CERT",
    "REQUESTS_CA_BUNDLE",
    "npm_config_cafile",
)
_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[A-Za-z0-9+/=\s]+-----END CERTIFICATE-----")


@dataclass(frozen=True, slots=True)
class TrustFiles:
    """The same roots in two formats."""

    bundle: Path
    java_store: Path

    @classmethod
    def inside(cls, folder: Path) -> Self:
        return cls(folder / "ca-bundle.pem", folder / "ca-bundle.p12")


def write_trust_files(folder: Path, ca_pem: bytes, extra_ca: Path | None) -> TrustFiles:
    """Merge the sidecar's CA with the system's roots, which an opaque tunnel still needs."""
    files = TrustFiles.inside(folder.absolute())
    sources = [ca_pem, _read_extra(extra_ca) if extra_ca else b"", _system_roots()]
    # Certificates only: a CA's file may hold its key too.
    roots = dict.fromkeys(_CERTIFICATE.findall(b"\n".join(sources)))
    bundle = b"".join(root + b"\n" for root in roots)
    if not (
        files.java_store.exists() and files.bundle.exists() and files.bundle.read_bytes() == bundle
    ):
        folder.mkdir(parents=True, exist_ok=True)
        _publish(files.java_store, _java_store(roots))
        _publish(files.bundle, bundle)  # last, because it vouches for the store
    return files


def proxy_environment(proxy_url: str) -> dict[str, str]:
    return dict.fromkeys(_PROXY_VARIABLES, proxy_url)


def client_environment(proxy_url: str, trust: TrustFiles) -> dict[str, str]:
    proxy = urlsplit(proxy_url)
    java = {
        "http.proxyHost": proxy.hostname,
        "http.proxyPort": proxy.port,
        "https.proxyHost": proxy.hostname,
        "https.proxyPort": proxy.port,
        # Java's default for http.nonProxyHosts is already the loopback names.
        "javax.net.ssl.trustStore": shlex.quote(str(trust.java_store)),
        "javax.net.ssl.trustStoreType": "PKCS12",
    }
    return {
        **proxy_environment(proxy_url),
        **dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(OWN_HOSTS)),
        **dict.fromkeys(_BUNDLE_VARIABLES, str(trust.bundle)),
        "NODE_USE_ENV_PROXY": "1",
        "JAVA_TOOL_OPTIONS": " ".join(f"-D{name}={value}" for name, value in java.items()),
    }


def git_environment(
    secrets: Mapping[str, SecretConfig],
    placeholder_of: Callable[[str], str],
    author: Callable[[], Mapping[str, str]] | None = None,
) -> dict[str, str]:
    """Make git offer the placeholder of each `git: true` secret. Pass only the agent's own."""
    settings: list[tuple[str, str]] = []
    for name, secret in secrets.items():
        for pattern in secret.patterns if secret.git else ():
            url = f"https://{Endpoint(pattern.host, pattern.port or 443).authority(443)}"
            password = shlex.quote(placeholder_of(name))
            # git appends its verb, which `:` swallows. Tokens work with any user name.
            helper = f"!echo username=x-access-token; echo password={password}; :"
            # The empty value drops inherited helpers, which would answer first or store this.
            settings += [(f"credential.{url}.helper", value) for value in ("", helper)]
            if not pattern.host.startswith("*"):
                host = Endpoint(pattern.host, 22).authority(22)
                remotes = (f"git@{host}:", f"ssh://git@{host}/", f"ssh://git@{host}:22/")
                settings += [(f"url.{url}/.insteadOf", remote) for remote in remotes]
    if not settings:
        return {}
    settings += (author or git_identity)().items()
    variables = {"GIT_CONFIG_COUNT": str(len(settings))}
    for number, (key, value) in enumerate(settings):
        variables |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return variables


def git_identity() -> dict[str, str]:
    # Not the user's PATH: it may lead into a folder where a sandbox has left its own `git`.
    git = shutil.which("git", path=f"/usr/local/bin:{os.defpath}:/run/current-system/sw/bin")
    if git is None:
        return {}
    try:
        listing = subprocess.run(
            [git, "config", "--null", "--get-regexp", r"^user\.(name|email)$"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=5,
        ).stdout
    except subprocess.TimeoutExpired:
        return {}
    entries = (entry.partition("\n") for entry in os.fsdecode(listing).split("\0"))
    return {key: value for key, _, value in entries if value and value.isprintable()}


def _system_roots() -> bytes:
    for path in (*SYSTEM_BUNDLES, Path(ssl.get_default_verify_paths().openssl_cafile)):
        if path.is_file():
            return path.read_bytes()
    return b""


def _read_extra(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise ExeatError(
            f"can't read the CA file {path}: {error.strerror}", "check upstream.ca_file"
        ) from None


def _java_store(roots: Iterable[bytes]) -> bytes:
    from cryptography import x509
    from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

    entries = []
    with warnings.catch_warnings(action="ignore"):  # some old roots have a serial number of 0
        for number, root in enumerate(roots):
            try:
                certificate = x509.load_pem_x509_certificate(root)
            except ValueError:
                continue  # one odd root of the system's shouldn't cost Java all the others
            entries.append(pkcs12.PKCS12Certificate(certificate, b"root-%d" % number))
    # Java is given no password, and would silently skip encrypted entries.
    return pkcs12.serialize_java_truststore(entries, NoEncryption())


def _publish(path: Path, content: bytes) -> None:
    """Another process may be reading it, and it may be another user's."""
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    with open(descriptor, "wb") as file:
        os.fchmod(descriptor, 0o644)
        file.write(content)
    os.replace(temporary, path)
