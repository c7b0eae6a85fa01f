"""A sidecar by hand, which calls a `Site`'s broker with whatever a test likes."""

import base64
import time
from concurrent.futures import ThreadPoolExecutor

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker import keys
from broker.leases import hour_of
from broker.minting import Held, mint_held
from broker.remote.wire import Binding, challenge


class Asker:
    def __init__(self, site, identity="web"):
        self.fleet, self.token = site.fleet, site.fleet.enrolment(identity)

    def post(self, path, body=None, method="POST"):
        return self.fleet.ask(method, f"/v1/sidecar/{path}", self.token, body)

    def ask_for(self, agent, **more):
        self.key = Ed25519PrivateKey.generate()
        holder = keys.encode(self.key.public_key().public_bytes_raw())
        return self.post("bindings", {"holder": holder, "agent": agent, **more})

    def bind(self, agent, **more):
        binding = Binding.model_validate(self.ask_for(agent, **more).json)
        self.held = Held(binding.chain(time.time()), self.key)
        return binding.id

    def bind_at_the_order_of(self, launcher, agent, task):
        token, key = self.fleet.token("launcher", name=launcher), {"key": "e" * 32}
        wish = {"sandbox": "warm", "agent": agent, "task": task}
        with ThreadPoolExecutor(2) as threads:
            waiting = threads.submit(self.post, "vacancies/warm", key)
            threads.submit(self.fleet.ask, "POST", "/v1/bindings", token, wish)
            [order] = waiting.result().json
            self.bind(agent, task=task, vacancy=["warm", key["key"]])
            self.post("vacancies/warm", key | {"order": order["id"]}, "PUT")

    def present(self, held, *, key=None, identity=None, age=0):
        links, now = tuple(held.chain.tokens), int(time.time()) - age
        identity = identity or self.post("charter", method="GET").json["identity"]
        proof = keys.encode((key or held.key).sign(challenge(identity, links, now)))
        return self.post("presentations", {"links": links, "time": now, "proof": proof})

    def secret(self, binding, name="token", more=(), holder="a" * 32):
        """Its value, or the code of the refusal."""
        want = {"chain": {"binding": binding, "more": more}, "holder": holder, "names": [name]}
        given = self.post("secrets", {"wants": [want]}).json[0][name]
        if given["fault"]:
            assert given["value"] is None
            return given["fault"]["code"]
        return base64.urlsafe_b64decode(given["value"]["value"]).decode()

    def lease(self, writer, binding, take, spent=0, lease="b" * 24):
        claims = {"bytes": [spent, spent, 0, take, take, 0, False]}
        renewal = {"chain": {"binding": binding}, "id": lease, "hour": hour_of(time.time())}
        renewal |= {"claims": claims, "last": False, "serial": time.time_ns()}
        return self.post(f"writers/{writer}/leases", {"leases": [renewal]})


def minted(site, name):
    service = site.fleet.service
    return mint_held(service.home, "test", service.config.agents, name)
