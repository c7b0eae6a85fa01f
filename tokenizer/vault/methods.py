"""What each way of logging in presents. Files are read anew each time, since they rotate."""

import re
from collections.abc import Mapping
from pathlib import Path

from tokenizer.secret import unavailable
from tokenizer.vault.settings import SERVICE_ACCOUNT_TOKEN, login_method, vault_token_file
from tokenizer.vault.transport import Json

MAX_CREDENTIAL = 64 * 1024


def given_token(environ: Mapping[str, str]) -> str:
    """Empty if there is none, which is right behind an Agent that adds its own."""
    if token := _credential(environ, "VAULT_TOKEN"):
        return token
    try:
        return _checked(_read(vault_token_file(environ)), "the Vault token")
    except OSError:
        return ""


def login_request(environ: Mapping[str, str]) -> tuple[str, Json]:
    """The path to post to, and the body."""
    method = login_method(environ)
    if method == "approle":
        body = {"role_id": _required(environ, "VAULT_ROLE_ID")}
        if secret_id := _credential(environ, "VAULT_SECRET_ID"):  # a role may go by address alone
            body["secret_id"] = secret_id
    elif method in ("jwt", "kubernetes"):
        if method == "kubernetes":
            environ = {"VAULT_JWT_FILE": str(SERVICE_ACCOUNT_TOKEN), **environ}
        body = {"role": environ.get("VAULT_ROLE", ""), "jwt": _required(environ, "VAULT_JWT")}
    else:
        hint = "set it to token, approle, jwt or kubernetes"
        raise unavailable("VAULT_AUTH_METHOD names no known method", hint)
    mount = environ.get("VAULT_AUTH_MOUNT", "").strip("/").removeprefix("auth/") or method
    return f"auth/{mount}/login", body


def _required(environ: Mapping[str, str], name: str) -> str:
    if value := _credential(environ, name):
        return value
    raise unavailable(f"the login to Vault needs {name}", f"set {name} or {name}_FILE")


def _credential(environ: Mapping[str, str], name: str) -> str:
    value = environ.get(name, "")
    if not value and (file := environ.get(f"{name}_FILE")):
        try:
            value = _read(Path(file))
        except OSError as error:
            raise unavailable(f"{name}_FILE can't be read: {error.strerror}") from None
    return _checked(value, name)


def _read(file: Path) -> str:
    with file.open(encoding="latin-1") as opened:
        return opened.read(MAX_CREDENTIAL)


def _checked(value: str, what: str) -> str:
    if not re.fullmatch(r"[!-~]*", value := value.strip()):
        raise unavailable(f"{what} holds a space or a character outside ASCII")
    return value
