"""Stand-ins for the servers that mint tokens, which check what they are shown as their docs say.

Each is its own API too: `/api` wants a token that it minted and that is still live, and echoes it.
"""

import base64
import json
import secrets
import time
from datetime import UTC, datetime
from urllib.parse import parse_qsl, unquote_plus

import jwt
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.upstream import Upstream, reply

CLIENT, CLIENT_SECRET = "client: one", "s3cret/with+odd&characters=0123456789"
KEY = rsa.generate_private_key(65537, 2048)
PEM = KEY.private_bytes(
    serialization.Encoding.PEM,
    serialization.PrivateFormat.TraditionalOpenSSL,
    serialization.NoEncryption(),
).decode()


def answer(status=200, **members):
    return reply(json.dumps(members), status, {"Connection": "close"})


class Minter(Upstream):
    """`minted` has the expiry of each token, and what it was asked for with."""

    def __init__(self, ca, lifetime=3600):
        super().__init__(ca.server_context("mint.test"))
        self.host = f"mint.test:{self.port}"
        self.url = f"https://{self.host}"
        self.lifetime = lifetime
        self.minted = {}
        self.answer = self._respond

    def new_token(self, asked):
        self.minted[token := secrets.token_hex(20)] = time.time() + self.lifetime, asked
        return token

    def _respond(self, request, wire):
        if request.method == "POST":
            wire.send(self.mint(request))
            raise EOFError
        token = (request["Authorization"] or "").removeprefix("Bearer ")
        live = token in self.minted and time.time() < self.minted[token][0]
        return reply(f"accepted {token}\n") if live else reply("rejected\n", 401)


class OAuthServer(Minter):
    """RFC 6749. A refresh token works once, and using it twice ends the grant."""

    def __init__(self, ca, lifetime=3600):
        super().__init__(ca, lifetime)
        self.refresh_tokens = [secrets.token_hex(20)]
        self.replayed = False

    def mint(self, request):
        form = dict(parse_qsl(request.body.decode()))
        login = form.get("client_id"), form.get("client_secret")
        if basic := request["Authorization"]:
            login = tuple(map(unquote_plus, base64.b64decode(basic[6:]).decode().split(":")))
        if login != (CLIENT, CLIENT_SECRET):
            return answer(401, error="invalid_client", error_description=str(login))
        more = {}
        if form["grant_type"] == "refresh_token":
            self.replayed |= form["refresh_token"] != self.refresh_tokens[-1]
            if self.replayed:
                return answer(400, error="invalid_grant")
            self.refresh_tokens.append(secrets.token_hex(20))
            more["refresh_token"] = self.refresh_tokens[-1]
        token = self.new_token(form)
        return answer(access_token=token, token_type="Bearer", expires_in=self.lifetime, **more)


class GoogleServer(Minter):
    ACCOUNT = "agent@project.iam.gserviceaccount.com"

    def mint(self, request):
        form = dict(parse_qsl(request.body.decode()))
        assert form["grant_type"] == "urn:ietf:params:oauth:grant-type:jwt-bearer"
        expected = {"audience": "https://oauth2.googleapis.com/token", "issuer": self.ACCOUNT}
        claims = jwt.decode(form["assertion"], KEY.public_key(), ["RS256"], **expected)
        assert claims["exp"] - claims["iat"] <= 3600
        return answer(access_token=self.new_token(claims), expires_in=self.lifetime)


class GitHubServer(Minter):
    def mint(self, request):
        assert request.target == "/app/installations/42/access_tokens"
        signed = request["Authorization"].removeprefix("Bearer ")
        claims = jwt.decode(signed, KEY.public_key(), ["RS256"], issuer="7")
        assert claims["exp"] <= time.time() + 600
        expiry = f"{datetime.fromtimestamp(time.time() + self.lifetime, UTC):%Y-%m-%dT%H:%M:%SZ}"
        return answer(201, token=self.new_token(request.json()), expires_at=expiry)
