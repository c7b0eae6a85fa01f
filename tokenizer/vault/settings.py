"""The variables and files that lead into Vault.

They belong to the machine and not to `exeat.yaml`, so no configuration can send a login elsewhere.
"""

from collections.abc import Mapping
from pathlib import Path

VAULT_VARIABLES = ("VAULT_TOKEN", "VAULT_ROLE_ID", "VAULT_SECRET_ID", "VAULT_JWT")
"""Each holds a credential. With `_FILE` added, it names a file that does."""

SERVICE_ACCOUNT_TOKEN = Path("/var/run/secrets/kubernetes.io/serviceaccount/token")


def vault_token_file(environ: Mapping[str, str]) -> Path:
    """Where `vault login` leaves its token."""
    return Path(environ.get("HOME") or Path.home()) / ".vault-token"


def login_method(environ: Mapping[str, str]) -> str:
    return environ.get("VAULT_AUTH_METHOD", "").strip().lower() or "token"


def vault_files(environ: Mapping[str, str]) -> list[Path]:
    """The files that would let their reader into Vault, whether or not they exist yet."""
    # A client certificate's file often holds the key too.
    names = ("VAULT_CLIENT_KEY", "VAULT_CLIENT_CERT", *(f"{v}_FILE" for v in VAULT_VARIABLES))
    files = [Path(path).absolute() for name in names if (path := environ.get(name))]
    if login_method(environ) == "kubernetes":
        files.append(SERVICE_ACCOUNT_TOKEN)
    # Kubernetes replaces a mounted file by a new one in a sibling folder, so the whole volume goes.
    return [
        vault_token_file(environ),
        *(file.parent if (file.parent / "..data").is_symlink() else file for file in files),
    ]
