"""An OpenShell policy's `network_policies`.

Where a match can't be written exactly, an allow rule shrinks or is left out, and a deny rule grows.
"""

import re
from collections.abc import Iterator
from itertools import permutations
from typing import Any, NamedTuple

from exeat.toolkit.importing import Effect, Imported, Inexpressible, checked
from exeat.toolkit.importing_globs import allowed_paths, denied_paths, has_class, names
from policies.addresses import is_public
from policies.errors import ExeatError
from policies.grants import AllowRule, DenyRule
from policies.hosts import WEB_PORTS, is_address
from policies.patterns import covers
from policies.questions import MCP_SESSION, TOOL_CALL

type Data = dict[str, Any]

_READ = ["GET", "HEAD", "OPTIONS"]
_OPERATIONS = ["query", "mutation", "subscription"]
_PRESETS: dict[str, dict[str, list[Data]]] = {
    "rest": {
        "read-only": [{"method": _READ}],
        "read-write": [{"method": [*_READ, "POST", "PUT", "PATCH"]}],
        "full": [{"method": "*"}],
    },
    "websocket": {
        "read-only": [{"method": "GET"}],
        "read-write": [{"method": "*"}],
        "full": [{"method": "*"}],
    },
    "graphql": {
        "read-only": [{"operation_type": "query"}],
        "read-write": [{"operation_type": _OPERATIONS[:2]}],
        "full": [{"operation_type": "*"}],
    },
}
_MATCHES = {  # the keys that can be expressed
    "rest": {"method", "path"},
    "websocket": {"method", "path"},
    "graphql": {"operation_type", "fields"},
    "mcp": {"method", "tool", "params"},
    "json-rpc": {"method"},
}
_ENDPOINT = {
    *("host", "port", "ports", "path", "protocol", "tls", "enforcement"),
    *("access", "rules", "deny_rules", "allowed_ips"),
}
_SETTINGS = {  # these permit no request and forbid none
    *("allow_encoded_slash", "websocket_credential_rewrite", "request_body_credential_rewrite"),
    *("allow_uninspected_credentials", "credential_signing", "signing_service", "signing_region"),
    *("persisted_queries", "graphql_persisted_queries", "graphql_max_body_bytes"),
    *("mcp", "json_rpc"),
}
_KNOWN_MCP = ("tools/*", "resources/**", "prompts/**", "completion/**")


class _Converted(NamedTuple):
    where: str
    inspected: bool
    scope: list[str]
    rules: list[AllowRule]


def convert(policy: Data) -> Imported:
    if str(policy.get("version") or 1).removesuffix(".0") != "1":
        raise ExeatError("this OpenShell policy is not of version 1, the only one that is read")
    imported, converted = Imported(), []
    for key in policy:
        if key == "network_middlewares":
            imported.remark("wider", key, "requests will not pass through these")
        elif key not in ("version", "network_policies"):
            imported.remark("not converted", key, "only network_policies is read")
    for name, entry in _mapping(policy.get("network_policies"), "network_policies").items():
        entry = _mapping(entry, name)
        for key in sorted(entry.keys() - {"name", "endpoints", "binaries"}):
            imported.remark("wider", f"{name}.{key}", "this key is unknown, and may be a limit")
        binaries = [_mapping(each, name).get("path") for each in _many(entry.get("binaries"))]
        if nobody := "binaries" in entry and not binaries:
            imported.remark("left out", name, "it names no binary, so nothing may use it")
        elif not {"/**", "**"} & set(map(str, binaries)):
            only = ", ".join(map(str, binaries)) or "the binaries that it should name"
            imported.remark(
                "wider", f"{name}.binaries", f"any program may connect, not only {only}"
            )
        for at, endpoint in enumerate([] if nobody else _many(entry.get("endpoints"))):
            where = f"{name}.endpoints[{at}]"
            converted.append(_Endpoint(imported, where, _mapping(endpoint, where)).convert())
    _report_overlaps(imported, converted)
    return imported


class _Endpoint:
    def __init__(self, imported: Imported, where: str, data: Data) -> None:
        self._imported, self._where, self._data = imported, where, data
        has_rules = any(data.get(key) for key in ("access", "rules", "deny_rules"))
        self._protocol = str(data.get("protocol") or ("rest" if has_rules else "")).lower()
        self._ports = _many(data.get("ports") or data.get("port"))
        self._host = str(data.get("host") or "")
        self._selector = str(data.get("path") or "**")

    def convert(self) -> _Converted:
        # First, and whatever becomes of the rest: a deny binds other endpoints of the host too.
        for at, match in enumerate(_many(self._data.get("deny_rules"))):
            where = f"{self._where}.deny_rules[{at}]"
            self._deny(where, _mapping(match, where))
        scope, rules = [], []
        try:
            scope = allowed_paths(self._selector)
            rules = self._allow(scope)
        except Inexpressible as why:
            self._imported.remark("left out", self._where, str(why))
        self._imported.allow |= dict.fromkeys(rules)
        return _Converted(self._where, self._protocol in _MATCHES, scope, rules)

    def _allow(self, scope: list[str]) -> list[AllowRule]:
        data, protocol, remarks = self._data, self._protocol, list[tuple[Effect, str]]()
        if unknown := sorted(data.keys() - _ENDPOINT - _SETTINGS):
            raise Inexpressible(f"the key {unknown[0]} is unknown, and may be a limit")
        if protocol not in ("", "tcp", *_MATCHES):
            raise Inexpressible(f"exeat can't read the protocol {protocol}")
        if not self._ports or not self._host.strip("*"):
            raise Inexpressible("a rule needs a host and a port")
        host = re.sub(r"^\*\*\.", "*.", self._host)
        if self._host.startswith("*."):
            remarks.append(("wider", f"{host} matches names at any depth, not one label"))
        addresses = _many(data.get("allowed_ips"))
        if addresses:
            remarks.append(("wider", "public addresses are allowed beside allowed_ips"))

        rules: list[AllowRule] = []
        for port in self._ports:
            shared = {"host": _authority(host, port), "addresses": addresses}
            pattern = checked(AllowRule, shared).pattern
            if is_address(pattern.host) and not (addresses or is_public(pattern.host)):
                remarks.append(("narrower", f"{host} is not public, and needs `addresses`"))
            skips = str(data.get("tls")).lower() == "skip"
            if protocol in _MATCHES:
                rules += self._inspected(shared, scope)
                if skips or str(data.get("enforcement")).lower() != "enforce":
                    remarks.append(("narrower", "its rules were not enforced, and now are"))
            elif protocol == "tcp" or pattern.port not in WEB_PORTS:
                rules.append(checked(AllowRule, shared | {"protocol": "tcp"}))
            else:
                rules.append(checked(AllowRule, shared | {"protocol": "tls" if skips else None}))
                only = "TLS" if skips else "HTTP"
                remarks.append(("narrower", f"only {only} passes; protocol: tcp lets all through"))
        for effect, text in remarks if rules else ():
            self._imported.remark(effect, self._where, text)
        for key in sorted(data.keys() & _SETTINGS):
            self._imported.remark("not converted", f"{self._where}.{key}", "it has no counterpart")
        return rules

    def _inspected(self, shared: Data, scope: list[str]) -> Iterator[AllowRule]:
        matches = self._matches()
        for where, match in matches:
            try:
                if extra := self._beyond(match):
                    raise Inexpressible(f"a rule can't match {extra}")
                paths = _within(allowed_paths(str(match.get("path") or "**")), scope)
                if self._protocol == "websocket" and not self._websocket(match, matches):
                    continue
                part = self._part(match, deny=False)
                whole = paths == ["/**"] and "methods" in part
                yield checked(AllowRule, shared | {"paths": None if whole else paths} | part)
                if "mcp" in part:
                    text = "any MCP rule also allows what a session needs, such as tools/list"
                    self._imported.remark("wider", self._where, text)
            except Inexpressible as why:
                self._imported.remark("left out", where, str(why))

    def _matches(self) -> list[tuple[str, Data]]:
        data, where = self._data, self._where
        if access := data.get("access"):
            preset = _PRESETS.get(self._protocol, {}).get(str(access).lower())
            if not preset or data.get("rules"):
                raise Inexpressible(f"access: {access} is not valid here")
            return [(where, match) for match in preset]
        if rules := _many(data.get("rules")):
            places = (f"{where}.rules[{at}]" for at in range(len(rules)))
            return [
                (place, _mapping(_mapping(rule, place).get("allow"), place))
                for place, rule in zip(places, rules, strict=True)
            ]
        if self._protocol == "mcp" and self._all_mcp():
            return [(where, {"method": method}) for method in _KNOWN_MCP]
        raise Inexpressible("it has neither access nor rules")

    def _all_mcp(self) -> bool:
        options = _mapping(self._data.get("mcp"), self._where)
        return str(options.get("allow_all_known_mcp_methods")).lower() == "true"

    def _websocket(self, match: Data, matches: list[tuple[str, Data]]) -> bool:
        """Whether `match` opens a WebSocket on which the client may say anything."""
        methods = {
            str(other.get("method")).upper()
            for _, other in matches
            if other.get("path") == match.get("path") and not self._beyond(other)
        }
        if "*" not in methods and not methods >= {"GET", "WEBSOCKET_TEXT"}:
            raise Inexpressible("exeat allows a WebSocket with all its messages, or not at all")
        self._imported.remark("wider", self._where, "a plain GET is allowed beside the WebSocket")
        return str(match.get("method")).upper() in ("*", "GET")

    def _beyond(self, match: Data) -> str:
        """The conditions that can't be expressed."""
        keys = [key for key in match if match[key] and key not in _MATCHES.get(self._protocol, ())]
        params = _mapping(match.get("params"), self._where)
        return " or ".join(keys + [f"params.{key}" for key in params if key != "name"])

    def _part(self, match: Data, deny: bool) -> Data:
        """The keys of a rule that say what may be asked."""
        method = match.get("method")
        if self._protocol == "graphql":
            operations = match.get("operation_type") or ("*" if deny else [])
            fields = names(_many(match.get("fields")), deny) or None
            found = {"operations": _OPERATIONS if operations == "*" else operations}
            return {"graphql": found | ({"fields": fields} if fields else {})}
        if not method and not deny and not (self._protocol == "mcp" and self._all_mcp()):
            raise Inexpressible("it names no method")
        if self._protocol == "json-rpc":
            return {"jsonrpc": {"methods": names(_many(method or "*"), deny)}}
        if self._protocol == "mcp":
            tool = match.get("tool") or _mapping(match.get("params"), self._where).get("name")
            tools = _many(tool.get("any") or "?" if isinstance(tool, dict) else tool)
            methods = names(_many(method or (TOOL_CALL if tools else "*")), deny)
            calls = any(covers(each, TOOL_CALL) for each in methods)
            rest = [] if tools else [each for each in methods if each != TOOL_CALL]
            rest = [each for each in rest if deny or each not in MCP_SESSION]
            return {"mcp": {"tools": names(tools or ["*"], deny) if calls else [], "methods": rest}}
        if self._protocol == "websocket":
            return {"methods": ["GET"]}
        return {"methods": None if method in ("*", None) else method}

    def _deny(self, where: str, match: Data) -> None:
        # A wildcard within a label becomes the whole label.
        host = re.sub(r"^.*\*[^.]*", "*", self._host) or "*"
        paths, exact = denied_paths(str(match.get("path") or self._selector))
        dropped = [self._beyond(match)] if self._beyond(match) else []
        dropped += ["the exact pattern"] * (not exact or has_class(match))
        dropped += ["the exact host"] * (host != self._host.replace("**", "*"))
        dropped += ["messages"] * (self._protocol == "websocket" and match.get("method") != "GET")
        for port in self._ports or [None]:
            try:
                part = self._part(match, deny=True)
                data = {"host": _authority(host, port), "paths": paths} | part
                self._imported.deny[checked(DenyRule, data)] = None
            except Inexpressible as why:
                raise ExeatError(f"{where} can't be converted: {why}", "mend the rule") from None
        if dropped:
            text = f"it denies more, since a rule can't match {' or '.join(dropped)}"
            self._imported.remark("narrower", where, text)


def _report_overlaps(imported: Imported, endpoints: list[_Converted]) -> None:
    """OpenShell picks one endpoint for a request, and exeat takes the union of its rules."""
    for one, other in permutations([each for each in endpoints if each.rules], 2):
        if not other.inspected or (one.inspected and one.scope == other.scope):
            continue
        narrower = all(any(covers(mine, path) for mine in one.scope) for path in other.scope)
        if narrower and any(
            rule.pattern.matches(theirs.pattern.host) and rule.ports == theirs.ports
            for rule in one.rules
            for theirs in other.rules[:1]
        ):
            imported.remark("wider", one.where, f"its rules also apply within {other.where}")


def _within(paths: list[str], scope: list[str]) -> list[str]:
    both = [path for path in paths if any(covers(wide, path) for wide in scope)]
    both += [path for path in scope if any(covers(wide, path) for wide in paths)]
    if not both:
        raise Inexpressible("its path does not lie within the endpoint's")
    return list(dict.fromkeys(both))


def _authority(host: str, port: object) -> str:
    host = f"[{host}]" if ":" in host and "[" not in host else host
    return f"{host}:{str(port).removesuffix('.0')}" if port else host


def _many(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _mapping(value: Any, where: str) -> Data:
    if value is not None and not isinstance(value, dict):
        raise ExeatError(f"{where} is not as OpenShell has it: keys and values belong here")
    return value or {}
