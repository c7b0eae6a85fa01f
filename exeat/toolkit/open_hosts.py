"""Hosts that strangers control a part of. Whatever an agent sends there, a stranger may collect."""

from functools import cache

from publicsuffixlist import PublicSuffixList

from policies.grants import AllowRule
from policies.hosts import HostPattern

# Requests that reach a stranger's corner, with ~ for the name that the stranger chose. A rule that
# is confined to the team's own bucket or hook matches none. No such list can be complete.
_OPEN = {
    "an object store": (
        *("ANY s3.amazonaws.com/~/~", "ANY ~.s3.amazonaws.com/~", "ANY ~.r2.dev/~"),
        *("ANY storage.googleapis.com/~/~", "ANY ~.storage.googleapis.com/~"),
        *("ANY ~.blob.core.windows.net/~/~", "ANY ~.r2.cloudflarestorage.com/~/~"),
        *("ANY ~.nyc3.digitaloceanspaces.com/~", "POST content.dropboxapi.com/2/files/upload"),
    ),
    "a paste site": (
        *("POST pastebin.com/api/api_post.php", "GET pastebin.com/raw/~", "ANY paste.rs/~"),
        *("ANY dpaste.com/~", "ANY hastebin.com/~", "ANY rentry.co/~", "ANY 0x0.st/~"),
        *("ANY transfer.sh/~", "ANY file.io/~", "ANY termbin.com/~"),
    ),
    "a home of gists and snippets": (
        *("POST api.github.com/gists", "ANY gist.github.com/~/~"),
        *("GET gist.githubusercontent.com/~/~/raw/~", "GET raw.githubusercontent.com/~/~/~/~"),
        "POST gitlab.com/api/v4/snippets",
    ),
    "a code host": (
        *("POST github.com/~/~.git/git-receive-pack", "POST gitlab.com/~/~.git/git-receive-pack"),
        "POST bitbucket.org/~/~.git/git-receive-pack",
    ),
    "a webhook service": (
        *("ANY webhook.site/~", "ANY ~.m.pipedream.net/~", "ANY ntfy.sh/~"),
        *("POST hooks.slack.com/services/~/~/~", "POST discord.com/api/webhooks/~/~"),
        *("POST hooks.zapier.com/hooks/catch/~/~", "ANY api.telegram.org/bot~/sendMessage"),
        *("ANY script.google.com/macros/s/~/exec", "POST docs.google.com/forms/d/e/~/formResponse"),
    ),
    "a tunnel to anyone's machine": (
        *("ANY ~.ngrok-free.app/~", "ANY ~.ngrok.io/~", "ANY ~.trycloudflare.com/~"),
        "ANY ~.loca.lt/~",
    ),
}


@cache
def open_places() -> list[tuple[str, AllowRule]]:
    """What each place is, and a rule that matches one stranger's part of it."""
    places = []
    for kind, requests in _OPEN.items():
        for request in requests:
            method, url = request.replace("~", "stranger").split()
            host, _, path = url.partition("/")
            for each in ("GET", "POST", "PUT") if method == "ANY" else (method,):
                rule = AllowRule(host=f"{host}:443", methods=(each,), paths=(f"/{path}",))
                places.append((kind, rule))
    return places


def is_over_public_suffix(pattern: HostPattern) -> bool:
    """Whether the names that a wildcard matches are handed out to anyone, as under `co.uk`."""
    return pattern.host.startswith("*.") and _is_suffix(pattern.host[2:])


def _is_suffix(name: str) -> bool:
    suffixes = _suffixes()
    return bool(suffixes.is_public(name) or suffixes.is_public(f"stranger.{name}"))


@cache
def _suffixes() -> PublicSuffixList:
    return PublicSuffixList(accept_unknown=False)  # `internal` and `corp` are nobody's to sell
