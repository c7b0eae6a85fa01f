"""Puts a policy's no into words, with the rule that would make it a yes."""

import json
import re
from collections.abc import Sequence

from policies.errors import Code, Refusal
from policies.hosts import WEB_PORTS, Endpoint
from policies.questions import MCP_SESSION, TUNNELS, Call, Decision, Question, Subject, Verdict

MAX_SHOWN = 200  # characters of a path


def credential_refusal(misused: Sequence[str], question: Question) -> Refusal | None:
    """Whatever the chain says, a secret goes only to its own hosts, and only in safety."""
    if misused:
        return misuse(misused[0], question.endpoint)
    if question.protocol == "http":
        return Refusal(
            Code.UNSAFE_FOR_SECRET, "a secret never goes over plain HTTP", "use https://"
        )
    if "TRACE" in question.methods or "TRACK" in question.methods:
        return Refusal(Code.UNSAFE_FOR_SECRET, "TRACE would echo the secret", "use another method")
    return None


def misuse(name: str, endpoint: Endpoint) -> Refusal:
    return Refusal(
        Code.PLACEHOLDER_MISUSE,
        f"secret {name} is not for {endpoint}",
        "send this token only to its own service",
    )


def policy_refusal(subject: Subject, question: Question, decision: Decision) -> Refusal:
    if decision.objection:
        code, messages = decision.objection
        return Refusal(code, "; ".join(messages), _ORG_HINTS[code])
    against = [(at, each) for at, each in enumerate(decision.verdicts) if each.why != "allowed"]
    if not against:
        return Refusal(Code.NOT_ALLOWED, "the chain is empty")
    at, verdict = min(against, key=lambda pair: _GRAVITY.index(pair[1].why))
    agent, what = subject.path(at), describe(question)
    # A task's link only repeats its agent's rules, so there is nothing of its own to edit.
    named = subject.links[:-1] if subject.task else subject.links
    lacking = [name for at, _ in against for name, _ in named[at : at + 1]] or [agent]
    add = f"ask the operator to add to the allow rules of {' and '.join(lacking)}:"
    rule = rule_for(question, _addresses(subject, question))

    if question.git and question.git.updates is None and _has_git_rule(subject, at, verdict):
        return Refusal(
            Code.UNINSPECTABLE_BODY,
            "the refs of this push could not be read, and a rule depends on them",
            "push without signing, and with fewer refs at a time",
        )
    match verdict.why:
        case "secret":
            missing = [
                name for name in question.secrets if name not in subject.links[at][1].secrets
            ]
            return Refusal(
                Code.PLACEHOLDER_MISUSE,
                f"{agent} is not granted the secret {missing[0]}",
                "send the request without this token",
            )
        case "deny_rule":
            return Refusal(
                Code.TUNNEL_NOT_ALLOWED if question.protocol in TUNNELS else Code.DENIED_BY_RULE,
                f"deny[{verdict.rules[0]}] of {agent} refuses {what}",
                "this is forbidden on purpose; do without it",
            )
        case "hidden":
            return Refusal(
                Code.TUNNEL_NOT_ALLOWED,
                f"an ask rule of {agent} must see inside {what}",
                "use HTTPS, and trust the sandbox's CA",
            )
        case "credentials" if question.foreign:
            return Refusal(
                Code.FOREIGN_CREDENTIAL,
                f"{question.host} has a brokered secret, but this carries another credential",
                f"use the token from the environment, or {add} {rule}",
            )
        case "credentials":
            return Refusal(
                Code.NOT_ALLOWED,
                f"only * allows {agent} {what}, and * never carries a secret",
                f"{add} {rule}",
            )
        case "some_readings" if len(question.methods) == 1 and len(question.paths) > 1:
            return Refusal(
                Code.AMBIGUOUS_PATH,
                f"{agent} is allowed only some of the ways in which servers read {what}",
                "send the path without dot segments, doubled slashes or escaped delimiters",
            )
    return Refusal(Code.NOT_ALLOWED, f"no rule of {agent} allows {what}", f"{add} {rule}")


def address_refusal(endpoint: Endpoint, address: str) -> Refusal:
    return Refusal(
        Code.ADDRESS_NOT_ALLOWED,
        f"{endpoint.host} is at {address}, which is not a public address",
        f"ask the operator to add `addresses: [{_yaml(address)}]` to this host's rule in each link",
    )


def describe(question: Question) -> str:
    host = _host(question)
    if question.protocol in TUNNELS:
        return f"a tunnel to {question.endpoint}"
    if (git := question.git) and git.service != "other":
        refs = ", ".join(update.ref for update in git.updates or ())[:MAX_SHOWN]
        repository = f"{host}/{git.repo[:MAX_SHOWN]}"
        if git.service == "fetch":
            return f"fetching {repository}"
        return f"pushing {refs} to {repository}" if refs else f"pushing to {repository}"
    place = f"{host}{question.paths[0][:MAX_SHOWN]}"
    if question.intent and question.intent.calls:
        calls = ", ".join(f"{action} {name}".strip() for _, action, name in question.intent.calls)
        return f"{calls[:MAX_SHOWN]} at {place}"
    return f"{' as '.join(question.methods)} {place}"


def rule_for(question: Question, addresses: Sequence[str] = ()) -> str:
    """The narrowest allow rule that matches, as YAML."""
    keys = {"host": _yaml(_host(question))}
    if question.protocol in TUNNELS:
        keys = {"host": _yaml(str(question.endpoint))}
        keys["protocol"] = question.protocol
    elif (git := question.git) and git.service != "other":
        refs = [update.ref for update in git.updates or ()][:5] or ["refs/heads/BRANCH"]
        push = f", push: {_list(refs)}" if git.service == "push" else ""
        keys["git"] = f"{{repos: {_list([git.repo])}{push}}}"
    elif question.intent and question.intent.calls:
        keys |= {"paths": _list(question.paths[:5])} | _calls(question.intent.calls[:10])
    else:
        keys |= {"methods": _list(question.methods), "paths": _list(question.paths[:5])}
    if addresses:
        keys["addresses"] = _list(addresses)
    if question.foreign:
        keys["other_credentials"] = "true"
    return "{" + ", ".join(f"{key}: {value}" for key, value in keys.items()) + "}"


def _addresses(subject: Subject, question: Question) -> list[str]:
    """Those that the chain already grants this host, without which a new rule would not work."""
    rules = [rule for _, grant in subject.links for rule in grant.allow]
    known = [
        each for rule in rules if rule.applies_to(question.endpoint) for each in rule.addresses
    ]
    return list(dict.fromkeys(known))


def _calls(calls: Sequence[Call]) -> dict[str, str]:
    actions = list(dict.fromkeys(call.action for call in calls))
    names = list(dict.fromkeys(call.name for call in calls if call.name))
    if calls[0].kind == "graphql":
        return {"graphql": f"{{operations: {_list(actions)}, fields: {_list(names)}}}"}
    if names or set(actions) <= set(MCP_SESSION):
        return {"mcp": f"{{tools: {_list(names)}}}"}
    return {"jsonrpc": f"{{methods: {_list(actions)}}}"}


_GRAVITY = ("secret", "deny_rule", "hidden", "no_rule", "some_readings", "credentials")
_ORG_HINTS = {
    Code.DENIED_BY_ORG: "this is the security team's policy; ask them",
    Code.UNINSPECTABLE_BODY: "send the request again",
    Code.TUNNEL_NOT_ALLOWED: "the security team can permit it with a `tunnel` rule in exeat.org",
}


def _has_git_rule(subject: Subject, at: int, verdict: Verdict) -> bool:
    grant = subject.links[at][1]
    if verdict.why == "deny_rule":
        git = grant.deny[verdict.rules[0]].git
        return bool(git and git.push)
    return verdict.why == "no_rule" and any(rule.git and rule.git.push for rule in grant.allow)


def _host(question: Question) -> str:
    usual = question.port if question.port in WEB_PORTS else None
    return question.endpoint.authority(usual)


def _list(items: Sequence[str]) -> str:
    return "[" + ", ".join(_yaml(_narrow(item[:MAX_SHOWN])) for item in items) + "]"


def _narrow(name: str) -> str:
    """An agent that asks for `/**` must not have the operator told to allow that."""
    return re.sub(r"\*+", "*", re.sub(r"(?<![^/])\*+(?![^/])", "NAME", name))


def _yaml(text: str) -> str:
    plain = re.fullmatch(r"[\w/][\w/.@%+-]*(:[0-9]+)?", text, re.ASCII)
    return text if plain else json.dumps(text)
