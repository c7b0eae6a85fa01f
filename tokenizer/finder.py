"""Finding one sandbox's placeholders, and anybody else's credentials, in a request."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field, replace

from policies.hosts import Endpoint
from tokenizer.config import SecretConfig
from tokenizer.credentials import (
    AMBIGUOUS_PARAMETERS,
    LOWER,
    SEPARATORS,
    WELL_KNOWN_HEADERS,
    WELL_KNOWN_PARAMETERS,
    Credential,
    CredentialReader,
    fold,
    unescape,
)
from tokenizer.draft import Actor
from tokenizer.minting import Mint, Minted, Minting
from tokenizer.places import FORM, Places
from tokenizer.shapes import has_token_prefix

type Header = tuple[bytes, bytes]

MAX_REMEMBERED = 256  # findings for each sandbox
MAX_REMEMBERED_BYTES = 4096  # of credentials in one finding

_ODD_NAME = re.compile(rb";|(?:^|&)[^&=%\[]*+[%\[]")
_INDEX = re.compile(rb"\[[0-9]*\]$")
_NOBODY: frozenset[str] = frozenset()


@dataclass(frozen=True, slots=True)
class Found:
    """The credentials of one request."""

    secrets: tuple[str, ...] = ()
    """Those whose placeholder stands in one of their declared places."""
    misused: tuple[str, ...] = ()
    """Of `secrets`, those that are not bound to this host and port."""
    foreign: bool = False
    """Whether this endpoint has a brokered secret, and the request has some other credential."""
    headers: Mapping[Header, Credential] = field(default_factory=dict, repr=False)
    parameters: Mapping[bytes, Credential] = field(default_factory=dict, repr=False)
    acting: tuple[tuple[str, Actor], ...] = ()
    """Of `secrets`, those whose kind signs or edits the request."""
    brokered: bool = False
    """Whether this endpoint has a brokered secret."""
    further: tuple[str, ...] = ()
    """The secrets of this endpoint for which `look_further` must be called."""
    minted: Mapping[bytes, Minted] = field(default_factory=dict, repr=False)


class Finder:
    """Built for one configuration and one set of placeholders.

    A secret in `withdrawn` has left the configuration. It is bound nowhere, so using it is misuse.
    """

    def __init__(
        self,
        configs: Mapping[str, SecretConfig],
        placeholders: Mapping[str, str],
        withdrawn: Mapping[str, SecretConfig],
        granted: Container[str] | None,
        mint: Mint,
    ) -> None:
        self.configs = configs
        self.granted = granted
        self._ambient = [
            name
            for name, config in configs.items()
            if config.ambient and name in placeholders and (granted is None or name in granted)
        ]
        self.minted, self._mint = mint.tokens, mint
        self._names = {text.encode(): name for name, text in placeholders.items()}
        self._names |= {text: token.secret.name for text, token in self.minted.items()}
        self._reader = CredentialReader(self._names)
        self._known = {**withdrawn, **configs}
        known = self._known.items()
        self._by_header = _index((h.lower(), name) for name, c in known for h in c.headers)
        self._by_parameter = _index((p, name) for name, c in known for p in c.query)
        self._headers = WELL_KNOWN_HEADERS.union(map(fold, self._by_header))
        self._parameters = WELL_KNOWN_PARAMETERS.union(
            AMBIGUOUS_PARAMETERS, map(fold, self._by_parameter)
        )
        self._remembered: dict[tuple[object, ...], Found] = {}

    def find(self, endpoint: Endpoint, headers: Iterable[Header], query: bytes) -> Found:
        """A client sends the same credentials again and again, so they are judged once."""
        watched = self._headers
        headers = [h for h in headers if h[0].translate(LOWER, SEPARATORS) in watched]
        pairs = self._watched_pairs(query) if query else []
        key = (endpoint, *headers, *pairs)
        found = self._remembered.get(key)
        if found is None:
            found = self._judge(endpoint, headers, pairs)
            if sum(len(n + v) for n, v in headers) + sum(map(len, pairs)) <= MAX_REMEMBERED_BYTES:
                if len(self._remembered) >= MAX_REMEMBERED:
                    self._remembered.clear()
                self._remembered[key] = found
        return found

    def find_login(self, endpoint: Endpoint, password: bytes) -> Found:
        """For a tunnel. The placeholder of a secret that is no login is misused in one."""
        names = self._reader.read(password, frozenset(self._known)).names
        bound = [n for n, c in self.configs.items() if c.login and c.is_bound_to(endpoint)]
        misused = tuple(name for name in names if name not in bound)
        return Found(names, misused, foreign=bool(password and bound and not names))

    def reads_body(self, found: Found, media_type: bytes) -> bool:
        return any(_declared(self.configs[name], media_type) for name in found.further)

    def look_further(self, found: Found, path: bytes, media_type: bytes, body: bytes) -> Found:
        """Add what is in the path and the body, and watch the reply if it may mint a token."""
        in_head = (*found.headers.values(), *found.parameters.values())
        used = {placeholder for credential in in_head for placeholder in credential.placeholders}
        acting: list[tuple[str, Actor]] = []
        secrets, foreign = set(found.secrets), found.foreign
        for name in found.further:
            config = self.configs[name]
            tokens = {p: self.minted.get(p) for p, its in self._names.items() if its == name}
            ours = {p: token.secret if token else None for p, token in tokens.items()}
            places = Places(
                config, ours, media_type if body and _declared(config, media_type) else b""
            )
            placed, other = places.find(path, body)
            foreign |= other
            if placed:
                secrets.add(name)
                acting.append((name, places))
            sent = [tokens[p] for p in used.union(placed) if p in tokens]
            if config.mints and any(token is None or token.renews for token in sent):
                acting.append((name, Minting(self._mint, config.mints)))
        # Signatures come last, so that they cover what was swapped.
        names = tuple(sorted(secrets))
        acting += [(n, c) for n in names if (c := self.configs.get(n)) and c.acts]
        return replace(found, secrets=names, foreign=foreign, acting=tuple(acting))

    def _watched_pairs(self, query: bytes) -> list[bytes]:
        watched, pairs = self._parameters, query.split(b"&")
        if _ODD_NAME.search(query):
            return [p for p in pairs if any(name in watched for name, _ in _readings(p))]
        return [p for p in pairs if p.partition(b"=")[0].translate(LOWER, SEPARATORS) in watched]

    def _judge(self, endpoint: Endpoint, headers: list[Header], pairs: list[bytes]) -> Found:
        read = self._reader.read
        in_headers = {h: read(h[1], self._by_header.get(h[0].lower(), _NOBODY)) for h in headers}
        in_query = {}
        for pair in pairs:
            name, _, value = pair.partition(b"=")
            in_query[pair] = read(unescape(value), self._by_parameter.get(unescape(name), _NOBODY))

        credentials = (*in_headers.values(), *in_query.values())
        bound = {name: c for name, c in self.configs.items() if c.is_bound_to(endpoint)}
        named = {name for credential in credentials for name in credential.names}
        secrets = sorted(named.union(name for name in self._ambient if name in bound))
        # An ambient secret stands beside whatever else a request logs in with.
        brokered = [config for config in bound.values() if not config.ambient]
        return Found(
            tuple(secrets),
            tuple(name for name in secrets if name not in bound),
            bool(brokered) and self._has_foreign(brokered, in_headers, pairs),
            {header: c for header, c in in_headers.items() if c.names},
            {pair: c for pair, c in in_query.items() if c.names},
            tuple((name, bound[name]) for name in secrets if name in bound and bound[name].acts),
            bool(brokered),
            tuple(n for n, c in bound.items() if c.has_more_places or c.mints),
            self.minted,
        )

    def _has_foreign(
        self, bound: list[SecretConfig], headers: Mapping[Header, Credential], pairs: list[bytes]
    ) -> bool:
        """What another host's secret declares means nothing here."""
        places = WELL_KNOWN_HEADERS.union(fold(h.encode()) for c in bound for h in c.headers)
        if any(c.foreign and fold(name) in places for (name, _), c in headers.items()):
            return True
        places = WELL_KNOWN_PARAMETERS.union(fold(p.encode()) for c in bound for p in c.query)
        return any(
            (name in places or (name in AMBIGUOUS_PARAMETERS and has_token_prefix(value)))
            and self._reader.read(value, _NOBODY).foreign
            for pair in pairs
            for name, value in _readings(pair)
        )


def _declared(config: SecretConfig, media_type: bytes) -> bool:
    if media_type == FORM:
        return bool(config.form_fields)
    return bool(config.json_fields) and media_type.endswith((b"/json", b"+json"))


def _readings(pair: bytes) -> list[tuple[bytes, bytes]]:
    """Each folded name and value that a server may see: some split at `;`, or take `name[]`."""
    readings: list[tuple[bytes, bytes]] = []
    for piece in {pair, *pair.split(b";")}:
        name, _, value = piece.partition(b"=")
        name, value = fold(unescape(name)), unescape(value)
        readings += (name, value), (_INDEX.sub(b"", name), value)
    return readings


def _index(places: Iterable[tuple[str, str]]) -> dict[bytes, frozenset[str]]:
    names = defaultdict(set)
    for place, name in places:
        names[place.encode()].add(name)
    return {place: frozenset(secrets) for place, secrets in names.items()}
