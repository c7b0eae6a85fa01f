"""Finding placeholders and swapping them. `<name>` is a placeholder, and `[...]` is base64."""

import re
from base64 import b64encode

import pytest

from policies.errors import Code, Refusal
from policies.hosts import Endpoint
from tokenizer.config import SecretConfig
from tokenizer.finder import MAX_REMEMBERED
from tokenizer.placeholders import Placeholders
from tokenizer.scrub import Scrubber
from tokenizer.store import SecretStore
from tokenizer.swap import swap

GITHUB = "ghp_Zq8wN3xK5vB7mC1dF9gH2jL4pR6tY0sA8eUi"
MAPS = "a&b+c/d=e f%g-0123456789"
STOLEN = "ghp_AAAAbbbb1111CCCCdddd2222EEEEffff3333"
API, MAPS_API = Endpoint("api.test", 443), Endpoint("maps.test", 443)
CONFIGS = {
    "github": SecretConfig(source="env:GITHUB", env="A", hosts="api.test"),
    "maps": SecretConfig(source="env:MAPS", env="B", hosts="maps.test", headers="X-M", query="k"),
    "withheld": SecretConfig(source="env:GITHUB", env="C", hosts="withheld.test"),
}


class Sandbox:
    def __init__(self):
        self.store = SecretStore(CONFIGS, {"GITHUB": GITHUB, "MAPS": MAPS})
        self.placeholders = Placeholders(self.store)

    def request(self, text):
        """Header lines, and a line that starts with `?` for the query."""
        text = re.sub(r"<(\w+)>", lambda match: self.placeholders.of(match[1]), text)
        data = re.sub(rb"(?<=asic )\[(.*?)\]", lambda match: b64encode(match[1]), text.encode())
        lines, _, query = data.partition(b"?")
        return [tuple(line.split(b": ", 1)) for line in lines.splitlines()], query

    def find(self, text, endpoint=API):
        return self.placeholders.find(endpoint, *self.request(text))

    def send(self, text, endpoint=API, scrubber=None):
        found = self.find(text, endpoint)
        secrets = {name: self.store.cached(name) for name in found.secrets}
        return swap(found, secrets, *self.request(text), scrubber or self.store.scrubber)


@pytest.fixture
async def sandbox():
    sandbox = Sandbox()
    await sandbox.placeholders.issue(["github", "maps"])
    return sandbox


@pytest.mark.parametrize(
    "text",
    [
        "Authorization: Bearer <github>",
        "Accept: */*\naUTHORIZATION: token <github>\nCookie: a=b\n?page=2&key=name&token=next",
        "Authorization: <github>",
        'Authorization: Token token="<github>"',
        "Authorization: Basic <github>",
        "Authorization: Basic [x-access-token:<github>]",
        "Authorization: basic [dev@example.com:<github>]",
        "Authorization: Basic [<github>:]",
        "Authorization: Basic [<github>:x-oauth-basic]",
        "Authorization: Basic [<github>:<github>]",
        "Authorization: Bearer <github>\nAuthorization: token <github>",
    ],
)
def test_a_placeholder_in_its_header_is_swapped(sandbox, text):
    found = sandbox.find(text)
    assert (found.secrets, found.misused, found.foreign) == (("github",), (), False)
    assert sandbox.send(text) == sandbox.request(text.replace("<github>", GITHUB))


def test_a_secret_in_a_query_is_escaped_and_the_rest_is_untouched(sandbox):
    _, query = sandbox.send("?q=a+b%2f&k=<maps>&&other=<maps>", MAPS_API)
    expected = "?q=a+b%2f&k=a%26b%2Bc%2Fd%3De%20f%25g-0123456789&&other=<maps>"
    assert query == sandbox.request(expected)[1]


def test_an_escaped_parameter_is_found(sandbox):
    escaped = "".join(f"%{ord(character):02x}" for character in sandbox.placeholders.of("maps"))
    assert sandbox.find(f"?%6b={escaped}", MAPS_API).secrets == ("maps",)


@pytest.mark.parametrize("endpoint", [API, Endpoint("elsewhere.test", 443)])
@pytest.mark.parametrize(
    "text",
    [
        "User-Agent: <github>",
        "X-Api-Key: <github>",
        "X-M: <github>",
        "X_M: <maps>",
        "Authorization: Bearer <maps>",
        "Authorization: Basic [user:<maps>]",
        "?access_token=<github>&k=<github>&K=<maps>&<maps>",
    ],
)
def test_a_placeholder_anywhere_else_is_neither_swapped_nor_refused(sandbox, text, endpoint):
    found = sandbox.find(text, endpoint)
    assert (found.secrets, found.misused, found.foreign) == ((), (), False)
    assert sandbox.send(text, endpoint) == sandbox.request(text)


@pytest.mark.parametrize("endpoint", [Endpoint("api.test", 8443), Endpoint("evil.test", 443)])
@pytest.mark.parametrize(
    "text", ["Authorization: Bearer <github>", "Authorization: Basic [a:<github>]", "?k=<maps>"]
)
def test_a_placeholder_toward_another_host_or_port_is_misuse(sandbox, text, endpoint):
    sandbox.find(text, API)  # what was remembered of another endpoint does not count
    found = sandbox.find(text, endpoint)
    assert found.misused == found.secrets != ()
    with pytest.raises(Refusal) as refusal:
        sandbox.send(text, endpoint)
    assert refusal.value.code is Code.PLACEHOLDER_MISUSE


@pytest.mark.parametrize(
    "text",
    [
        "Authorization: Bearer STOLEN",
        "Authorization: STOLEN",
        "Authorization: Bearer <github>STOLEN",
        "Authorization: Bearer STOLEN <github>",
        "Authorization: STOLEN <github>",
        "Authorization: Bearer <github>, Bearer STOLEN",
        "Authorization: Bearer <github>\nauthorization: Bearer STOLEN",
        "Authorization: Bearer STOLEN\nAuthorization: Bearer <github>",
        "Authorization: Bearer <github>\nX-API-KEY: STOLEN",
        "Authorization: Bearer <github>\nx_api_key: STOLEN",
        "Authorization: Basic [stranger:password]",
        "Authorization: Basic [STOLEN:]",
        "Authorization: Basic [STOLEN:<github>]",
        "Authorization: Basic [<github>:STOLEN]",
        "Authorization: Basic [a:STOLEN:<github>]",
        "Authorization: Basic [a:<github>] STOLEN",
        "Authorization: Basic A",
        "Private-Token: STOLEN",
        "?access_token=STOLEN",
        "?a=1&Access%5fToken=STOLEN",
        "?a=1;access_token=STOLEN",
        "?access_token[]=STOLEN",
        "?apiKey=STOLEN",
        "?access_token=%0A",
        "?key=STOLEN",
    ],
)
def test_somebody_elses_key_is_foreign_where_a_secret_is_brokered(sandbox, text):
    text = text.replace("STOLEN", STOLEN)
    assert sandbox.find(text, API).foreign
    assert sandbox.find(text, Endpoint("withheld.test", 443)).foreign
    assert not sandbox.find(text, Endpoint("elsewhere.test", 443)).foreign


@pytest.mark.parametrize("text", ["X-M: other", "x_m: other", "?k=<maps>&k=other", "?K=other"])
def test_a_declared_place_is_guarded_on_that_secrets_hosts_alone(sandbox, text):
    assert sandbox.find(text, MAPS_API).foreign
    assert not sandbox.find(text.replace("<maps>", ""), API).foreign


@pytest.mark.parametrize(
    "text", ["Authorization: ", "Authorization: Bearer", "Authorization: Basic [:]", "?api_key="]
)
def test_an_empty_credential_is_not_foreign(sandbox, text):
    assert not sandbox.find(text).foreign


async def test_another_sandboxs_placeholder_is_foreign(sandbox):
    other = Sandbox()
    await other.placeholders.issue(["github"])
    found = sandbox.find(f"Authorization: Bearer {other.placeholders.of('github')}")
    assert (found.secrets, found.foreign) == ((), True)


def test_finding_follows_a_reload(sandbox):
    text, moved = "Authorization: Bearer <github>", Endpoint("moved.test", 443)
    assert not sandbox.find(text).misused

    sandbox.store.reconfigure({"github": SecretConfig(source="env:A", env="A", hosts="moved.test")})
    assert sandbox.find(text).misused
    assert not sandbox.find(text, moved).misused

    sandbox.store.reconfigure({})
    assert sandbox.find(text, moved).misused == ("github",)


def test_whatever_was_injected_is_scrubbed_and_an_agent_cannot_grow_the_memory(sandbox):
    scrubber = Scrubber()
    sandbox.send("Authorization: <github>", scrubber=scrubber)
    matcher = scrubber.matcher()

    for length in range(MAX_REMEMBERED + 10):
        user = "u" * length
        [(_, sent)], _ = sandbox.send(f"Authorization: Basic [{user}:<github>]", scrubber=scrubber)
        left = scrubber.scrub(sent).removeprefix(b"Basic ").rstrip(b"=").rstrip(b"*")
        assert b64encode(f"{user}:".encode()).startswith(left)

    assert scrubber.matcher() is matcher
    assert len(sandbox.placeholders._finder._remembered) <= MAX_REMEMBERED
