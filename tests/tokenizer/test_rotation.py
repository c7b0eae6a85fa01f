"""A refresh token that the server replaces must not be lost, nor used twice."""

import json
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import pytest

from policies.errors import Refusal
from tokenizer.context import Context, Surroundings
from tokenizer.kinds.oauth2 import OAuth2
from tokenizer.kinds.rotation import FOLDER
from tokenizer.material import Material


class Endpoint:
    def __init__(self, home):
        self.home = home
        self.shown = []
        self.gives = {"access_token": "an-access-token", "expires_in": "3600"}

    def derive(self, scope="read"):
        """As a new process would."""
        keys = {"source": "env:A", "env": "B", "hosts": "a.test", "token_url": "https://a.test/t"}
        kind = OAuth2(**keys, grant="refresh_token", client_id="cli", scopes=scope)
        return kind.derive(Material(b"refresh-0"), Context(Surroundings({}, self.home), self.post))

    def post(self, url, headers, body):
        self.shown.append(dict(parse_qsl(body.decode()))["refresh_token"])
        return 200, json.dumps({"refresh_token": f"refresh-{len(self.shown)}", **self.gives})


@pytest.fixture
def endpoint(tmp_path):
    return Endpoint(tmp_path)


def test_processes_take_turns(endpoint):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(endpoint.derive, "abcdefgh"))

    assert endpoint.shown == [f"refresh-{number}" for number in range(8)]


def test_the_new_token_is_kept_even_from_a_reply_that_is_no_use(endpoint):
    gives, endpoint.gives = endpoint.gives, {}
    with pytest.raises(Refusal, match="no access_token"):
        endpoint.derive()
    endpoint.gives = gives

    made = endpoint.derive()

    assert endpoint.shown == ["refresh-0", "refresh-1"]
    assert {b"refresh-0", b"refresh-2"} <= set(made.hidden)


def test_a_token_is_not_spent_if_the_next_could_not_be_saved(endpoint):
    (endpoint.home / FOLDER).touch()
    with pytest.raises(Refusal, match="can't be saved"):
        endpoint.derive()
    assert endpoint.shown == []


@pytest.mark.parametrize(("content", "message"), [(b"\2", "newer exeat"), (b"\1abc", "damaged")])
def test_a_file_that_cannot_be_read_never_brings_back_a_spent_token(endpoint, content, message):
    endpoint.derive()
    [file] = (path for path in (endpoint.home / FOLDER).iterdir() if not path.suffix)
    file.write_bytes(content)

    with pytest.raises(Refusal, match=message):
        endpoint.derive()
    assert (endpoint.shown, file.read_bytes()) == (["refresh-0"], content)
