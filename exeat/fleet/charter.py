"""A joined sidecar's configuration, which is the broker's."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from broker.home import create_once, private_folder
from broker.remote.line import Denied, Line, Unreachable
from broker.remote.wire import ROOT, Charter
from exeat.capabilities.catalogue import Catalogue
from exeat.config import Config
from exeat.config.model import VERSION, ConfigFile
from exeat.fleet.link import line_to, with_environment
from exeat.trust import require_trusted
from policies.errors import ExeatError, Refusal

OWN = ("gateway", "kubernetes", "sandboxes")  # sections that are about this machine alone
_OF_THE_FILE = ("project", "path", "named", "digest", "warnings", "broker", "catalogue")


@dataclass(frozen=True, slots=True, kw_only=True)
class Joined(Config):
    own: Config
    """This machine's, from which the next is made."""
    charter: Charter
    setbacks: dict[str, tuple[float, Refusal]] = field(default_factory=dict, compare=False)
    """By agent: until when the broker is believed unable to bind it, and why."""


def joined(config: Config, home: Path) -> Joined:
    """Ask the broker, unless `config` has come from it. It blocks."""
    if isinstance(config, Joined):
        return config
    config = with_environment(config)
    _refuse_overrides(config)
    require_trusted(config, home, config.named)  # or a sandbox could say where the token goes
    return _fetched(config, home)


def latest(config: Config, home: Path) -> Joined:
    """Ask again. This machine's file is not looked at, so that it can't hold up a change."""
    assert isinstance(config, Joined)
    return _fetched(config.own, home)


def _fetched(config: Config, home: Path) -> Joined:
    line = line_to(config)
    with explaining(line):
        charter = line.call("GET", f"{ROOT}/charter", Charter)
    sections = _with_files(charter, home)
    try:
        file = ConfigFile.model_validate(
            sections | {"version": VERSION}, context={"described": True}
        )
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        reason = f"can't use the broker's {'.'.join(map(str, first['loc']))}: {first['msg']}"
        raise ExeatError(
            reason, "install here the version and plugins that the broker has"
        ) from None
    theirs = {
        name: getattr(file, name) for name in sections.keys() - {"capabilities", "registries"}
    }
    return Joined(
        project=charter.project,
        path=config.path,
        named=config.named,
        digest=config.digest,
        broker=config.broker,
        catalogue=Catalogue(file.capabilities, file.registries),
        own=config,
        charter=charter,
        **{name: getattr(config, name) for name in OWN} | theirs,
    )


@contextmanager
def explaining(line: Line) -> Iterator[None]:
    """For whoever starts the sidecar, who may be told more than an agent is."""
    try:
        yield
    except Unreachable as error:
        error.reason = f"can't reach the broker at {line.url}: {error.cause}"
        error.hint = "give its CA in broker.ca_file" if "not trusted" in error.cause else ""
        raise
    except Denied as error:
        if error.status == 401:
            error.reason = f"the broker at {line.url} refused this sidecar: {error.reason}"
            error.hint = "ask an admin for an enrolment token"
        raise


def _refuse_overrides(config: Config) -> None:
    blank = Config(project="")
    names = (each.name for each in fields(Config) if each.name not in (*OWN, *_OF_THE_FILE))
    written = [name for name in names if getattr(config, name) != getattr(blank, name)]
    written += ["capabilities"] if config.catalogue.own else []
    written += ["registries"] if config.catalogue.registries and not config.agents else []
    if written:
        assert config.broker
        raise ExeatError(
            f"{config.named or 'the configuration'} joins the broker at {config.broker.url}, "
            f"which alone defines {', '.join(written)}",
            "move that to the broker's exeat.yaml; to run without a broker, remove `broker:` and "
            "unset EXEAT_BROKER",
        )


def _with_files(charter: Charter, home: Path) -> dict[str, Any]:
    sections = dict(charter.sections)
    files = {name: _saved(text, home) for name, text in charter.certificates.items()}
    upstream = sections["upstream"] = {**sections["upstream"], "ca_file": files.get("upstream")}
    if "proxy" in files:
        upstream["proxy"] = {**upstream["proxy"], "ca_file": files["proxy"]}
    sections["policy"] = {**sections["policy"], "opa_ca_file": files.get("opa")}
    return sections


def _saved(text: str, home: Path) -> Path:
    name = hashlib.sha256(text.encode()).hexdigest()[:32]
    path = private_folder(private_folder(home) / "fleet") / f"{name}.pem"
    if not path.exists():
        create_once(path, text.encode())
    return path
