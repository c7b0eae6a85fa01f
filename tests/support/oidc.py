"""A stand-in for an OpenID Connect provider, written from the specifications.

It has discovery and a JWKS, the code flow with PKCE (RFC 7636), the device flow (RFC 8628) and
refresh tokens that are good once. Whoever visits one of its pages is signed in as `user`.

with Provider() as provider:
    config = {"service": {"oidc": provider.config}, "roles": [...]}
    token = provider.token(sub="u-1", email="approver@example.com", groups=["web"])
"""

import base64
import hashlib
import json
import secrets
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlencode, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import rsa

DEVICE_GRANT = "urn:ietf:params:oauth:grant-type:device_code"


class Provider:
    """With `secret`, its one client is confidential."""

    client_id = "exeat"

    def __init__(self, *, secret=None, device=True):
        self.secret, self.device = secret, device
        self.user = {"sub": "u-1", "email": "ops@example.com"}
        self.life, self.down, self.asked = 3600, False, []
        self.keys, self._grants = {}, {}
        self.rotate()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.provider = self
        self.issuer = f"http://127.0.0.1:{self._server.server_port}"
        self.config = {"issuer": self.issuer, "client_id": self.client_id}

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def rotate(self):
        self.kid = secrets.token_hex(4)
        self.keys[self.kid] = rsa.generate_private_key(65537, 2048)

    def token(self, key=None, algorithm="RS256", **claims):
        """An ID token. A claim given as None is left out."""
        now = int(time.time())
        usual = {"iss": self.issuer, "aud": self.client_id, "iat": now, "exp": now + self.life}
        whole = usual | self.user | {"email_verified": True} | claims
        present = {name: value for name, value in whole.items() if value is not None}
        key = None if algorithm == "none" else key or self.keys[self.kid]
        return jwt.encode(present, key, algorithm, headers={"kid": self.kid})

    def answer(self, method, path, fields, authorization):
        self.asked.append(path)
        if self.down:
            return 503, {}
        if method == "POST" and not self._is_client(fields, authorization):
            return 401, {"error": "invalid_client"}
        pages = {
            ("GET", "/.well-known/openid-configuration"): self._discovery,
            ("GET", "/jwks"): self._jwks,
            ("GET", "/authorize"): self._authorize,
            ("POST", "/device"): self._offer_device,
            ("GET", "/activate"): self._activate,
            ("POST", "/token"): self._redeem,
        }
        return pages[method, path](fields) if (method, path) in pages else (404, {})

    def _is_client(self, fields, authorization):
        if self.secret is None:
            return fields.get("client_id") == self.client_id
        pair = base64.b64encode(f"{self.client_id}:{self.secret}".encode()).decode()
        return authorization == f"Basic {pair}"

    def _discovery(self, _):
        device = {"device_authorization_endpoint": f"{self.issuer}/device"} if self.device else {}
        return 200, device | {
            "issuer": self.issuer,
            "authorization_endpoint": f"{self.issuer}/authorize",
            "token_endpoint": f"{self.issuer}/token",
            "jwks_uri": f"{self.issuer}/jwks",
            "response_types_supported": ["code"],
            "subject_types_supported": ["public"],
            "id_token_signing_alg_values_supported": ["RS256"],
            "code_challenge_methods_supported": ["S256"],
        }

    def _jwks(self, _):
        to_jwk = jwt.algorithms.RSAAlgorithm.to_jwk
        public = ((kid, to_jwk(key.public_key(), as_dict=True)) for kid, key in self.keys.items())
        return 200, {"keys": [jwk | {"kid": kid, "use": "sig"} for kid, jwk in public]}

    def _authorize(self, fields):
        demanded = {"client_id": self.client_id, "response_type": "code"}
        demanded["code_challenge_method"] = "S256"
        if not demanded.items() <= fields.items() or "openid" not in fields["scope"].split():
            return 400, {"error": "invalid_request"}
        code = self._grant("authorization_code", user=self.user, **fields)
        return (
            302,
            f"{fields['redirect_uri']}?{urlencode({'code': code, 'state': fields['state']})}",
        )

    def _offer_device(self, fields):
        user_code = secrets.token_hex(4).upper()
        return 200, {
            "device_code": self._grant(DEVICE_GRANT, user=None, user_code=user_code, **fields),
            "user_code": user_code,
            "verification_uri": f"{self.issuer}/activate",
            "verification_uri_complete": f"{self.issuer}/activate?user_code={user_code}",
            "expires_in": 120,
            "interval": 1,
        }

    def _activate(self, fields):
        for grant in list(self._grants.values()):
            if grant.get("user_code") == fields["user_code"]:
                grant["user"] = self.user
                return 200, {}
        return 404, {}

    def _redeem(self, fields):
        code = fields.get("code") or fields.get("device_code") or fields.get("refresh_token")
        grant = self._grants.get(code)
        if not grant or grant["type"] != fields.get("grant_type"):
            return 400, {"error": "invalid_grant"}
        if grant["user"] is None:
            return 400, {"error": "authorization_pending"}
        del self._grants[code]
        if grant["type"] == "authorization_code":
            digest = hashlib.sha256(fields.get("code_verifier", "").encode()).digest()
            shown = base64.urlsafe_b64encode(digest).rstrip(b"=").decode(), fields["redirect_uri"]
            if shown != (grant["code_challenge"], grant["redirect_uri"]):
                return 400, {"error": "invalid_grant"}
        tokens = {"access_token": secrets.token_hex(16), "token_type": "Bearer"}
        tokens["id_token"] = self.token(**grant["user"], nonce=grant.get("nonce"))
        if "offline_access" in (scope := grant["scope"]).split():
            tokens["refresh_token"] = self._grant("refresh_token", user=grant["user"], scope=scope)
        return 200, tokens

    def _grant(self, kind, **about):
        self._grants[code := secrets.token_hex(16)] = about | {"type": kind}
        return code


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, body = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0))
        fields = dict(parse_qsl(body.decode() or url.query))
        asked = self.command, url.path, fields, self.headers["Authorization"]
        status, answer = self.server.provider.answer(*asked)
        self.send_response(status)
        if status == 302:
            self.send_header("Location", answer)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass
