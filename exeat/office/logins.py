"""Which token a command shows a broker, and the sign-ins that `exeat login` keeps."""

import fcntl
import hashlib
import os
import tempfile
import time
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from broker.home import private_folder
from broker.keyfiles import read_file
from exeat.config.joining import BrokerLink
from exeat.home import state_home
from exeat.office.client import BrokerClient, checked_url
from exeat.service.errors import Unauthenticated
from policies.disk import authorization
from policies.errors import ExeatError

MAX_TOKEN = 2**15
EARLY = 30  # seconds before its expiry at which a token is replaced


class Renewal(BaseModel):
    token_endpoint: str
    client_id: str
    refresh_token: str
    ca_file: Path | None = None


class Login(BaseModel):
    version: Literal[1] = 1
    broker: str
    token: str
    expires_at: float | None = None
    ca_file: Path | None = None
    renewal: Renewal | None = None


def client_for(
    url: str, ca_file: Path | None = None, link: BrokerLink | None = None
) -> BrokerClient:
    """With EXEAT_TOKEN(_FILE), else the kept sign-in, else the configuration's `broker.token`."""
    url = checked_url(url)
    if link and link.url.rstrip("/") != url:
        link = None  # its token is for another broker
    kept = read_login(url)
    named = os.environ.get("EXEAT_BROKER_CA")
    ca_file = ca_file or (Path(named) if named else None) or (link.ca_file if link else None)

    def token() -> str:
        if given := os.environ.get("EXEAT_TOKEN"):
            return given
        if file := os.environ.get("EXEAT_TOKEN_FILE"):
            return read_file(Path(file), "token", MAX_TOKEN).decode("latin-1")
        if kept:
            return current_token(url)
        header = authorization(link.token if link else None)
        return header.get("Authorization", "").removeprefix("Bearer ")

    return BrokerClient(url, token, ca_file or (kept.ca_file if kept else None))


def read_login(url: str) -> Login | None:
    try:
        return Login.model_validate_json(_path(url).read_bytes())
    except (FileNotFoundError, ValidationError):  # signing in again mends either
        return None


def keep(login: Login) -> Path:
    path = _path(login.broker)
    folder = private_folder(private_folder(state_home()) / path.parent.name)
    with tempfile.NamedTemporaryFile("w", dir=folder, delete_on_close=False) as draft:  # mode 0600
        draft.write(login.model_dump_json())
        draft.close()
        os.replace(draft.name, path)
    return path


def forget(url: str) -> bool:
    existed = _path(url).exists()
    _path(url).unlink(missing_ok=True)
    return existed


def current_token(url: str) -> str:
    # A refresh token may be good only once, so two commands must not both spend it.
    folder = os.open(_path(url).parent, os.O_RDONLY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        login = read_login(url)
        if login and login.renewal and (login.expires_at or 0) < time.time() + EARLY:
            from exeat.office.signing_in import renewed

            try:
                keep(login := renewed(login, login.renewal))
            except ExeatError as error:
                reason = f"the sign-in has ended: {error.reason}"
                raise Unauthenticated(reason, f"run `exeat login --broker {url}`") from None
        return login.token if login else ""
    finally:
        os.close(folder)


def _path(url: str) -> Path:
    return state_home() / "logins" / f"{hashlib.sha256(url.encode()).hexdigest()[:32]}.json"
