"""Two teams at one broker, each with something of every kind that a broker keeps.

All that is a team's has the team's name in it, so any reply can be searched for it. Where the API
server would say whose a pod's token is, the token's own claims are believed.
"""

import json
import os
import secrets
import time
from contextlib import contextmanager
from functools import cached_property
from unittest.mock import patch

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker import keys
from broker.keyfiles import public_text
from broker.leases import hour_of
from broker.remote.wire import challenge
from exeat.service.principal import Pod
from exeat.service.token_review import Reviewer
from policies.compiler import compile_rego
from policies.disk import Disk
from tests.support.fleet import InProcess
from tests.support.programs import PATH, program
from tests.support.scribe import Scribe

TEAMS = ("maple", "walnut")


@contextmanager
def two_tenants(folder):
    program("opa")
    (rego := folder / "rule.rego").write_text('package exeat.org\ndeny contains "no" if input.no\n')
    with patch.dict(os.environ, PATH=PATH):
        bundle = compile_rego([rego], None, Disk()).pack()
    config = {"secrets": {}, "agents": {}, "teams": {}, "identities": []}
    config["service"] = {"token_review": {}, "offline": "1h"}
    for team in TEAMS:
        (file := folder / f"{team}.key").write_text(f"the-real-key-of-the-team-{team}")
        config["secrets"][f"{team}-key"] = {"source": f"file:{file}", "env": team.upper()}
        config["secrets"][f"{team}-key"]["hosts"] = f"{team}.test"
        rights = {"allow": f"{team}.test", "secrets": f"{team}-key", "budget": {"bytes": "9MB"}}
        config["agents"][f"{team}-bot"] = rights
        config["teams"][team] = {"agents": f"{team}-bot"}
        named = {"tokens": f"{team}-*", "service_accounts": f"{team}/*"}
        config["identities"].append(named | {"agents": f"{team}-bot", "gateway": True})
    with (
        InProcess(folder / "fleet", config, tls=False) as fleet,
        patch.object(Reviewer, "review", _believe),
    ):
        fleet.bundle = bundle
        for team in TEAMS:
            Tenant(fleet, team).move_in()
        yield fleet


def pod_token(namespace):
    return jwt.encode({"sub": f"system:serviceaccount:{namespace}:default"}, "k" * 32)


def _believe(_, token):
    *_, namespace, account = jwt.decode(token, options={"verify_signature": False})["sub"].split(
        ":"
    )
    return Pod(namespace, account, f"{namespace}-pod", f"{namespace}-uid")


class Tenant:
    """Each thing is made, through the API, when it is first named."""

    def __init__(self, fleet, team):
        self.fleet, self.team, self.agent = fleet, team, f"{team}-bot"
        self.name = f"{team}-{secrets.token_hex(4)}"
        self.key = Ed25519PrivateKey.generate()
        self.holder = keys.encode(self.key.public_key().public_bytes_raw())
        self.admin = fleet.token("admin", teams=[team], name=f"{team}-admin")
        self.host = fleet.enrolment(f"{team}-host", [team])
        self.pod = pod_token(team)

    def move_in(self):
        _ = self.decision, self.credential, self.case, self.revoked, self.revision
        self.call("POST", f"/v1/sidecar/writers/{self.writer}/leases", self.host, self.leases)

    def call(self, method, path, token, body=None):
        reply = self.fleet.ask(method, path, token, body)
        assert reply.status < 300, reply.text
        return reply.json if reply.body else None

    @cached_property
    def token(self):
        return self.call("POST", "/v1/tokens", self.admin, self.token_order)["name"]

    @property
    def token_order(self):
        return {"name": self.name, "roles": ["auditor"], "teams": [self.team]}

    @cached_property
    def revision(self):
        return self.call("POST", f"/v1/policy/revisions?team={self.team}", self.admin, self.bundle)[
            "number"
        ]

    @property
    def bundle(self):
        return self.fleet.bundle

    @cached_property
    def revoked(self):
        target = {"agent": self.agent, "task": f"{self.name}-gone"}
        self.call("POST", "/v1/revocations", self.admin, target)
        return target

    @property
    def delegation(self):
        order = {"name": self.name, "holder": public_text(self.key.public_key())}
        return order | {"acting": {"agent": self.agent}, "grant": {"allow": "inherit"}}

    @cached_property
    def links(self):
        return self.call("POST", "/v1/delegations", self.admin, self.delegation)["links"]

    def presentation(self, token):
        """Even with the chain's key, and a proof made out to whoever has `token`."""
        identity, now = self.call("GET", "/v1/sidecar/charter", token)["identity"], int(time.time())
        proof = keys.encode(self.key.sign(challenge(identity, tuple(self.links), now)))
        return {"links": self.links, "time": now, "proof": proof}

    @cached_property
    def credential(self):
        return self.call("POST", "/v1/credentials", self.admin, {"agent": self.agent})

    @cached_property
    def pod_password(self):
        path, order = "/v1/sidecar/pod/credential", {"agent": self.agent}
        return self.call("POST", path, self.pod, order)["password"]

    @cached_property
    def writer(self):
        return self.call("POST", "/v1/sidecar/writers", self.host)["writer"]

    @cached_property
    def chain(self):
        asking = {"holder": self.holder, "agent": self.agent}
        return {"binding": self.call("POST", "/v1/sidecar/bindings", self.host, asking)["id"]}

    @property
    def leases(self):
        lease = {"chain": self.chain, "id": "b" * 24, "hour": hour_of(time.time()), "last": False}
        return {"leases": [lease | {"claims": {"bytes": [0, 0, 0, 9, 9, 0, False]}, "serial": 1}]}

    @cached_property
    def filing(self):
        about = dict.fromkeys(("sandbox", "likeness", "summary"), self.name)
        request = {"method": "POST", "url": f"https://{self.team}.test/", "secrets": [], "asks": []}
        body = {"body": "", "body_is_whole": True}
        return about | request | body | {"chain": self.chain, "id": secrets.token_hex(6)}

    @cached_property
    def case(self):
        self.call("POST", f"/v1/sidecar/writers/{self.writer}/cases", self.host, self.filing)
        return self.filing["id"]

    @cached_property
    def decision(self):
        scribe = Scribe(self.fleet.service.archive, sidecar=f"token:{self.team}-host")
        scribe.now = time.time() - 60
        about = {"project": self.fleet.project.name, "host": f"{self.team}.test"}
        with scribe:
            scribe.request(self.agent, code="placeholder_misuse", **about)
            sent = scribe.decision(self.agent, secrets=[[f"{self.team}-key", "file", "1"]], **about)
            scribe.outcome(sent, sent=0, received=0)  # as the ledger has it
        return sent


def holdings(fleet, team):
    """All that the stores have of a team's, to compare before and after."""
    stores, kinds = fleet.service.stores, ("token", "binding", "credential", "vacancy", "revision")
    things = [
        *(json.dumps(paper.body) for kind in kinds for paper in stores.papers.list(kind)),
        *(f"{each.id} {each.identity}" for each in stores.writers.alive()),
        *map(repr, stores.ledger.accounts()),
        *map(repr, stores.approvals.cases()),
        *map(repr, stores.revocations.current()[1]),
    ]
    return sorted(each for each in things if team in each)
