"""Package registries: the rules that let a client install, and the variables that point it there.

Every rule is GET and HEAD, but for npm's audit. So none of these can publish.
"""

import ipaddress
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, StringConstraints, model_validator

from policies.errors import Refusal
from policies.grants import AllowRule, Grant, Network
from policies.hosts import Endpoint, is_address, parse_endpoint
from policies.model import ONE_OR_MANY, Model
from policies.paths import path_pattern

CLIENTS = {"pypi": "pip", "npm": "npm", "apt": "apt"}
MAX_REGISTRIES = 100

_PORTS = {"https": 443, "http": 80}
_PRIVATE = ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7")
_LOOPBACK = {
    "localhost": ("127.0.0.1/32", "::1/128"),
    "127.0.0.1": ("127.0.0.1/32",),
    "::1": ("::1/128",),
}
# Names that nobody can register, so that no stranger chooses their addresses.
_INSIDE_NAME = re.compile(r"[^.]+|.+\.(internal|local|home\.arpa|lan|corp|svc)")
_NPM_AUDIT = ("-/npm/v1/security/advisories/bulk", "-/npm/v1/security/audits/quick")


def _endpoint(url: str) -> Endpoint:
    parts = urlsplit(url)
    return parse_endpoint(parts.netloc.rpartition("@")[2], _PORTS[parts.scheme])


def _folder(url: str) -> str:
    return urlsplit(url).path.rstrip("/")


def _bare_url(text: str) -> str:
    """With no user, password or query, any of which may be a credential. No error quotes it."""
    try:
        parts = urlsplit(text.strip())
        # After a password with a stray slash, the rest of it would pass for the path.
        if re.search(r"[\s*]|[^/]@", parts.path) or "@" in parts.query + parts.fragment:
            raise ValueError
        path_pattern(f"{_folder(parts.geturl())}/**")
        authority = _endpoint(parts.geturl()).authority(_PORTS[parts.scheme])
    except (ValueError, KeyError, Refusal):
        raise ValueError("write a URL like https://mirror.example.com/simple") from None
    return f"{parts.scheme}://{authority}{parts.path.rstrip('/')}/"


Url = Annotated[str, AfterValidator(_bare_url)]


class Registry(Model):
    url: Url
    downloads: Annotated[tuple[Url, ...], ONE_OR_MANY] = ()
    """Where the registry sends clients for files, if not below its own address."""
    addresses: Annotated[tuple[Network, ...] | None, ONE_OR_MANY] = None
    scope: Annotated[str, StringConstraints(pattern=r"^@[\w.~-]+$")] | None = None
    """For npm: the one scope that this registry serves."""

    @model_validator(mode="before")
    @classmethod
    def _url_alone(cls, value: Any) -> Any:
        return {"url": value} if isinstance(value, str) else value

    def rules(self, capability: str) -> list[AllowRule]:
        folder = _folder(self.url)
        # A Python index keeps its files beside `simple`, and not below it.
        top = folder.rpartition("/")[0] if capability == "pypi" else folder
        places = [(self.url, top), *((url, _folder(url)) for url in self.downloads)]
        rules = [self._rule(url, ("GET", "HEAD"), [f"{path}/**"]) for url, path in places]
        if capability == "npm":
            rules.append(self._rule(self.url, ("POST",), [f"{folder}/{end}" for end in _NPM_AUDIT]))
        return rules

    def is_named_by(self, grants: Sequence[Grant]) -> bool:
        """Every link must cover the host, and the last by name: `*` says nothing of a mirror."""
        endpoint = _endpoint(self.url)
        hosts = [
            {r.pattern.host for r in grant.allow if r.applies_to(endpoint)} for grant in grants
        ]
        return bool(hosts) and all(hosts) and endpoint.host in hosts[-1]

    def _rule(self, url: str, methods: tuple[str, ...], paths: list[str]) -> AllowRule:
        # An allow rule needs every reading of a path, and GitLab names a project group%2Fname.
        paths = list(dict.fromkeys([*paths, *(re.sub("(?i)%2F", "/", path) for path in paths)]))
        addresses = _likely_addresses(url) if self.addresses is None else self.addresses
        return AllowRule(
            host=str(_endpoint(url)), methods=methods, paths=tuple(paths), addresses=addresses
        )


Registries = Annotated[tuple[Registry, ...], Field(max_length=MAX_REGISTRIES), ONE_OR_MANY]


class RegistriesConfig(Model):
    pypi: Registries = ()
    npm: Registries = ()
    apt: Registries = ()


def _likely_addresses(url: str) -> tuple[str, ...]:
    """A mirror may be private where a certificate, or a name that no stranger owns, vouches."""
    host = _endpoint(url).host
    if host in _LOOPBACK:
        return _LOOPBACK[host]
    if is_address(host):
        return (str(ipaddress.ip_network(host)),)
    return _PRIVATE if url.startswith("https:") or _INSIDE_NAME.fullmatch(host) else ()


def client_variables(registries: Mapping[str, Sequence[Registry]]) -> dict[str, str]:
    """apt has no variable for its sources. It reads /etc/apt, which a sandbox shares."""
    variables = _python_variables(registries.get("pypi", ()))
    for registry in reversed(registries.get("npm", ())):  # so that the first wins
        if registry.scope:
            variables[f"npm_config_{registry.scope}:registry"] = registry.url
        else:
            variables["npm_config_registry"] = registry.url
    hosts = {_endpoint(each.url).host for listed in registries.values() for each in listed}
    if hosts & _LOOPBACK.keys():
        # Or the client would look for this mirror on the sandbox's own loopback.
        direct = ",".join(host for host in _LOOPBACK if host not in hosts)
        variables |= {"NO_PROXY": direct, "no_proxy": direct}
    return variables


def _python_variables(indexes: Sequence[Registry]) -> dict[str, str]:
    if not indexes:
        return {}
    first, *others = (index.url for index in indexes)
    urls = [url for index in indexes for url in (index.url, *index.downloads)]
    variables = {
        **dict.fromkeys(("PIP_INDEX_URL", "UV_DEFAULT_INDEX"), first),
        **dict.fromkeys(("PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL"), " ".join(others)),
        # pip skips a plain HTTP index otherwise.
        "PIP_TRUSTED_HOST": " ".join(urlsplit(u).netloc for u in urls if u.startswith("http:")),
    }
    return {name: value for name, value in variables.items() if value}
