"""What the broker tells one sidecar identity of its configuration."""

import hashlib
import json
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from broker.chains import LOCAL_ISSUER
from broker.config import lineage
from broker.remote.wire import Charter
from exeat.config import Config
from exeat.service.principal import Principal
from exeat.service.revisions import in_force
from exeat.service.service import Service
from policies.disk import Disk
from policies.published import Rules
from tokenizer.descriptions import describe

_WHOLE = ("limits", "profiles", "isolation", "prices")


class Edition:
    """One configuration under one policy. `name` is the same on replicas that agree on both."""

    def __init__(self, config: Config, rules: Rules, certificates: dict[str, str]) -> None:
        self.config, self.rules, self.certificates = config, rules, certificates
        whole = repr((config.digest, certificates, rules.model_dump_json()))
        self.name = hashlib.sha256(whole.encode()).hexdigest()[:16]

    def charter(self, who: Principal) -> Charter:
        config = self.config
        runs = [name for name in config.agents if who.may_run(config.agent_path(name))]
        # Its agents' ancestors too, whose profiles and floors apply.
        agents = {each for name in runs for each in lineage(config.agents, name)}
        sections = {name: _written(getattr(config, name)) for name in _WHOLE}
        sections |= {
            "agents": {name: _written(it) for name, it in config.agents.items() if name in agents},
            "secrets": {name: describe(config.secrets[name]) for name in self._secrets(who, runs)},
            "capabilities": _written(config.catalogue.own),
            "registries": _written(config.catalogue.registries),
            "approvals": _written(config.approvals, exclude={"webhook"}),
            "upstream": _written(config.upstream, exclude={"ca_file": True, "proxy": {"ca_file"}}),
            "policy": _written(config.policy, include={"timeout", "poll", "opa_url"}),
        }
        if token := config.policy.opa_token:  # where it is on each sidecar's machine
            sections["policy"]["opa_token"] = (
                f"env:{token.env}" if token.env else f"file:{token.file}"
            )
        return Charter(
            edition=self.name,
            identity=who.id,
            name=who.name,
            strict=config.service.strict,
            project=config.project,
            runs={name: stamp_of(config, name) for name in runs},
            sections=sections,
            certificates=self.certificates,
            rules=self.rules.within(who.runs.roots).model_dump(mode="json"),
        )

    def _secrets(self, who: Principal, runs: list[str]) -> list[str]:
        config, roots = self.config, who.runs.roots
        names = {secret for name in runs for secret in config.agents[name].secrets}
        for name, issuer in config.issuers.items():
            if roots is None or any(its == name != LOCAL_ISSUER for its, _ in roots):
                names.update(issuer.secrets)
        if config.upstream.proxy and config.upstream.proxy.credentials:
            names.add(config.upstream.proxy.credentials)
        return [name for name in config.secrets if name in names]


class Editions:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._latest: Edition | None = None

    def current(self) -> Edition:
        """It may read files."""
        config, rules, latest = self._service.config, in_force(self._service), self._latest
        if latest is None or latest.config is not config:
            latest = self._latest = Edition(config, rules, _certificates_of(config))
        elif latest.rules is not rules:  # a file that has gone since must not hold up a revision
            latest = self._latest = Edition(config, rules, latest.certificates)
        return latest


def stamp_of(config: Config, agent: str) -> str:
    """Of all that its chain is made from."""
    above = [(name, _written(config.agents[name])) for name in lineage(config.agents, agent)]
    return hashlib.sha256(json.dumps(above, sort_keys=True).encode()).hexdigest()[:16]


def _written(section: object, **choice: Any) -> Any:
    if hasattr(section, "model_dump"):
        # It would warn of `allow`, which is validated by hand, and writes it well all the same.
        return section.model_dump(mode="json", exclude_defaults=True, warnings=False, **choice)
    if isinstance(section, dict):
        return {name: _written(each) for name, each in section.items()}
    if isinstance(section, list | tuple):
        return [*map(_written, section)]
    return to_jsonable_python(section)


def _certificates_of(config: Config) -> dict[str, str]:
    proxy = config.upstream.proxy
    files = {"upstream": config.upstream.ca_file, "opa": config.policy.opa_ca_file}
    files["proxy"] = proxy.ca_file if proxy else None
    return {name: _certificates(path) for name, path in files.items() if path}


def _certificates(path: Path) -> str:
    """Only those, though the file may hold a key too."""
    text, (begin, end) = (
        Disk().read(path).decode("latin-1"),
        ("-----BEGIN CERTIFICATE-----", "-----END CERTIFICATE-----"),
    )
    return "".join(f"{begin}{each.partition(end)[0]}{end}\n" for each in text.split(begin)[1:])
