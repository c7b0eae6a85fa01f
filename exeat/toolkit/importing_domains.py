"""A list of domains or URLs, or the `dstdomain` lists of a squid.conf."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from exeat.toolkit.importing import Imported, Inexpressible, checked
from policies.addresses import is_public
from policies.grants import AllowRule, DenyRule
from policies.hosts import is_address

type Line = tuple[str, list[str]]  # where, and its words

_QUOTES = "\"'\u2018\u2019\u201c\u201d"
_BULLETS = ("-", "*", "\u2022", "\u2013", "\u2014")
_SQUID = ("acl", "http_access")


def convert(text: str) -> Imported:
    imported, lines = Imported(), list(_lines(text))
    if any(words[0] in _SQUID for _, words in lines):
        _squid(imported, lines)
        return imported
    for where, words in lines:
        words = words[1:] if words[0] in _BULLETS and words[1:] else words
        names = [name for word in words for each in re.split("[,;]", word) if (name := _bare(each))]
        if len(names) > 1 and not all(map(_is_name, names)):
            # Such as `deny evil.example`, or a blocklist's `0.0.0.0 evil.example`.
            imported.remark("left out", where, "this line holds more than domains")
            continue
        for name in names:
            _add(imported, where, name.removeprefix("!"), deny=name.startswith("!"))
    return imported


def _lines(text: str) -> Iterator[Line]:
    words: list[str] = []
    for number, line in enumerate([*re.split(r"\r*\n|\r", text), ""], start=1):
        line = re.split(r"(?:^|\s)(?:#|//|;\s)|^\s*;|#(?!\S*/)", line, maxsplit=1)[0].strip()
        words += line.removesuffix("\\").split()
        if words and not line.endswith("\\"):
            yield f"line {number}", words
            words = []


def _bare(word: str) -> str:
    return word.strip(_QUOTES)


def _is_name(word: str) -> bool:
    return "." in word and not word.replace(".", "").isdigit()


def _add(imported: Imported, where: str, word: str, deny: bool) -> None:
    try:
        for data in _rules(word):
            if deny:
                imported.deny[checked(DenyRule, data)] = None
                continue
            rule = checked(AllowRule, data)
            imported.allow[rule] = None
            host = rule.pattern.host
            if host == "localhost" or (is_address(host) and not is_public(host)):
                imported.remark("narrower", where, f"{host} is not public, and needs `addresses`")
    except Inexpressible as why:
        imported.remark("wider" if deny else "left out", where, f"{'not denied: ' * deny}{why}")


def _rules(word: str) -> list[dict[str, Any]]:
    """A URL is never quoted back, since it may hold a password."""
    if re.fullmatch(r"[0-9a-fA-F:.]+/[0-9.]+", word):
        raise Inexpressible("a range of addresses; name each host")
    if word.count(":") > 1 and re.fullmatch(r"[0-9a-fA-F:.]+", word):
        word = f"[{word}]"
    try:
        url = urlsplit(word if "://" in word else f"//{word}")
        port = url.port
    except ValueError:
        raise Inexpressible("this is not a host or a URL") from None
    if url.scheme not in ("", "http", "https"):
        raise Inexpressible(f"{url.scheme} is not HTTP; write a rule with protocol: tcp")
    if url.query:
        raise Inexpressible("rules do not match a query")
    if "@" in url.netloc and not url.scheme:
        raise Inexpressible("this is an email address")
    host = url.netloc.rpartition("@")[2]
    if not re.search(r"[^*.]\.\w|^\*?\.\w|^localhost\b|^\[", host):
        raise Inexpressible("this is not a domain")
    if url.scheme and port is None:
        host += ":443" if url.scheme == "https" else ":80"
    paths = [f"{url.path.rstrip('/*')}/**"] if url.path.strip("/*") else None
    # To Squid, .example.com is the name itself and all below it.
    hosts = [host[1:], f"*{host}"] if host.startswith(".") else [host]
    return [{"host": each, "paths": paths} for each in hosts]


def _squid(imported: Imported, lines: list[Line]) -> None:
    lists: dict[str, list[tuple[str, str]]] = defaultdict(list)
    access: list[Line] = []
    for where, words in lines:
        match words:
            case ["acl", name, "dstdomain", *values]:
                lists[name] += [(where, value) for value in values if not value.startswith("-")]
            case ["http_access", "allow" | "deny", _, *_]:
                access.append((where, words[1:]))
            case ["acl", name, kind, *_]:
                imported.remark("not converted", where, f"{name} is a {kind} list, not dstdomain")
            case _:
                imported.remark("not converted", where, "this is not a list of domains")
    if not access:
        for name in lists:
            text = "taken as allowed, since no http_access line says that it is a blocklist"
            imported.remark("wider", f"acl {name}", text)
            _add_list(imported, lists[name], deny=False)
        return
    used = _access(imported, access, lists)
    for name in (name for name in lists if name not in used):
        imported.remark("left out", f"acl {name}", "no http_access line allows it")


def _access(
    imported: Imported, access: list[Line], lists: dict[str, list[tuple[str, str]]]
) -> set[str]:
    """Squid takes the first line that matches, and a line matches when all its lists do."""
    used: set[str] = set()
    for at, (where, (verb, *terms)) in enumerate(access):
        named = [term for term in terms if term in lists]
        negated = [term[1:] for term in terms if term[:1] == "!" and term[1:] in lists]
        others = " ".join(t for t in terms if t.removeprefix("!") not in lists and t != "all")
        allows_later = any(words[0] == "allow" for _, words in access[at + 1 :])
        if verb == "deny" and not allows_later:
            continue  # what no rule allows is denied
        if verb == "deny" and terms == ["all"]:
            break
        if verb == "allow" and len(named) == 1:
            _add_list(imported, lists[named[0]], deny=False)
            for name in negated:
                _add_list(imported, lists[name], deny=True)
            if others:
                imported.remark("wider", where, f"allowed without the condition {others}")
        elif verb == "deny" and named:
            _add_list(imported, lists[named[0]], deny=True)
            if len(terms) > 1 or imported.allow:
                imported.remark(
                    "narrower", where, f"all of {named[0]} is denied, whatever allows it"
                )
        elif verb == "deny" and len(terms) == 1 and negated and _then_all(access[at + 1 :]):
            _add_list(imported, lists[negated[0]], deny=False)
            if len(access[at + 1 :]) > 1 or access[-1][1] != ["allow", "all"]:
                imported.remark("wider", where, f"{negated[0]} is allowed to any client")
        elif verb == "deny":
            imported.remark("wider", where, f"not denied: {' '.join(terms)}")
            continue
        else:
            imported.remark("left out", where, "it does not name one list of domains")
            continue
        used.update(named[:1], negated)
    return used


def _then_all(later: list[Line]) -> bool:
    """Whether the next allow, after `deny !LIST`, is for every destination."""
    terms = next(words[1:] for _, words in later if words[0] == "allow")
    return terms in (["all"], ["localnet"], ["localhost"])


def _add_list(imported: Imported, values: list[tuple[str, str]], deny: bool) -> None:
    for where, value in values:
        if value.startswith('"'):
            text = f"{'not denied: ' * deny}the file {value} is not read; import it too"
            imported.remark("wider" if deny else "left out", where, text)
        else:
            _add(imported, where, value, deny)
