"""One field of a secret in Vault's key-value engine, version 1 or 2."""

from collections.abc import Mapping

from policies.errors import Refusal
from tokenizer.secret import unavailable
from tokenizer.vault.client import connect
from tokenizer.vault.transport import Json, member


class VaultSource:
    """`path` is written as `vault kv get` takes it."""

    def __init__(self, path: str, field: str, environ: Mapping[str, str]) -> None:
        self._path = path
        self._field = field
        self._vault = connect(environ)
        self._location: tuple[str, bool] | None = None
        self.timeout = self._vault.timeout

    def read(self) -> tuple[bytes, str]:
        api_path, versioned = self._location or self._locate()
        self._location = None  # after a failure, look again: the mount may have been upgraded
        fields, version = self._get(api_path), ""
        if versioned:
            fields, version = fields["data"], str(fields["metadata"]["version"])
        value = field_of(fields, self._field)
        self._location = api_path, versioned
        return value, version

    def too_slow(self) -> Refusal:
        return self._vault.transport.too_slow()

    def _locate(self) -> tuple[str, bool]:
        """Ask as the vault command does. Any token with a right below the mount is answered."""
        mount = self._get(f"sys/internal/ui/mounts/{self._path}")
        # Each read of a dynamic engine would mint a credential that nothing revokes.
        if mount["type"] not in ("kv", "generic"):
            raise unavailable(
                "its path is not in one of Vault's key-value engines",
                "for a dynamic secret, write vault-lease:PATH#FIELD",
            )
        if (mount.get("options") or {}).get("version") != "2":
            return self._path, False
        namespace, prefix, rest = f"/{self._path}".partition(f"/{mount['path']}")
        if not rest:
            raise unavailable("its path names a mount in Vault, and no secret below it")
        return f"{namespace}{prefix}data/{rest}".lstrip("/"), True

    def _get(self, api_path: str) -> Json:
        return member(self._vault.call("GET", api_path), "data")


def field_of(fields: Json, name: str) -> bytes:
    if name not in fields:
        raise unavailable("Vault's secret has no such field", "the vault command lists its fields")
    if not isinstance(value := fields[name], str):
        raise unavailable("the field in Vault is not a string")
    return value.encode()
