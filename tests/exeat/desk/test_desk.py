"""`http://exeat.internal/`, as an agent behind `exeat serve` meets it."""

import copy
import json
import ssl
import subprocess
import time
from contextlib import contextmanager

import httpx
import pytest

from tests.support.ca import Ca
from tests.support.programs import wait_until
from tests.support.serve import Project
from tests.support.stage import LOOPBACK, TOKEN
from tests.support.upstream import Upstream

pytestmark = pytest.mark.slow

DESK = "http://exeat.internal"


class Agent:
    def __init__(self, env, api):
        self.env, self.api = env, api

    def ask(self, method, url, **options):
        trust = ssl.create_default_context(cafile=self.env["SSL_CERT_FILE"])
        proxy = self.env["HTTPS_PROXY"]
        with httpx.Client(proxy=proxy, verify=trust, trust_env=False, timeout=30) as http:
            return http.request(method, url, **options)

    def get(self, path="/repos/a", token=None):
        """The code of the refusal, or `ok`."""
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        answer = self.ask("GET", f"https://api.test:{self.api.port}{path}", headers=headers)
        return answer.headers.get("Exeat-Denied", answer.text)

    def me(self):
        return self.ask("GET", DESK).json()

    def order(self, name, **keys):
        return self.ask("POST", f"{DESK}/delegates", json={"name": name, "allow": "inherit"} | keys)

    def delegate(self, name, **keys):
        answer = self.order(name, **keys)
        assert answer.status_code == 201, answer.text
        return Agent(self.env | answer.json()["environment"], self.api)


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return Ca(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="module")
def api(ca):
    with Upstream(ca.server_context("api.test")) as api:
        yield api


def rule(api, path="/repos/**"):
    host = f"api.test:{api.port}"
    return {"host": host, "methods": ["GET"], "paths": [path], "addresses": LOOPBACK}


@contextmanager
def serving(folder, ca, api, limits=None, **more):
    secret = {"source": "env:REAL_TOKEN", "env": "TOKEN", "hosts": [f"api.test:{api.port}"]}
    lead = {"allow": [rule(api)], "secrets": ["api"], "budget": {"bytes": "10MB"}, **more}
    config = {
        "secrets": {"api": secret, "payroll": secret | {"env": "PAYROLL"}},
        "agents": {"lead": lead, "auditor": {"allow": ["books.test"], "secrets": ["payroll"]}},
        "upstream": {"ca_file": ca.file, "hosts": {"api.test": "127.0.0.1"}},
        "limits": limits or {},
    }
    with Project(folder, config, env={"REAL_TOKEN": TOKEN}).serve("lead") as served:
        lead = Agent(served.env, api)
        lead.served, lead.project = served, served.project
        yield lead


@pytest.fixture(scope="module")
def lead(tmp_path_factory, ca, api):
    with serving(tmp_path_factory.mktemp("desk"), ca, api) as lead:
        yield lead


def test_an_agent_learns_its_rights_its_budget_and_why_it_was_refused(lead, api):
    child = lead.delegate("curious", allow=[rule(api, "/repos/a")], secrets=["api"])
    assert (child.get(), child.get("/repos/b")) == ("ok", "not_allowed")
    refused = lead.project.row(agent="lead/curious", decision="deny")

    me = child.me()

    assert (me["agent"], me["confined"]) == ("lead/curious", False)
    assert me["allow"] == [rule(api, "/repos/a")]
    assert [secret["env"] for secret in me["secrets"]] == ["TOKEN"]
    assert me["budget"]["bytes"]["limited_by"] == "lead"
    assert 0 < me["budget"]["bytes"]["left"] <= 10_000_000 - me["budget"]["bytes"]["used"]
    assert [each["decision_id"] for each in me["refusals"]] == [refused.decision_id]
    assert "/repos/b" in me["refusals"][0]["reason"]


def test_it_learns_nothing_of_sources_other_agents_or_the_host(lead):
    text = json.dumps(lead.me())
    private = (TOKEN, "REAL_TOKEN", "auditor", "books.test", "payroll", str(lead.project.folder))
    assert [word for word in private if word in text] == []


def test_the_example_in_the_reply_works(lead, tmp_path):
    example = lead.me()["delegation"]["in_this_sandbox"]["example"]
    script = example.replace("COMMAND", f"curl -fsS {DESK}").replace("/tmp/", f"{tmp_path}/")
    done = subprocess.run(script, shell=True, env=lead.served.environ, capture_output=True)
    assert json.loads(done.stdout)["agent"] == "lead/helper"
    assert "not confined" in (tmp_path / "helper.sh").read_text()


def test_a_placeholder_works_only_with_its_own_credential(lead, api):
    child = lead.delegate("holder", secrets=["api"])
    assert child.get(token=child.env["TOKEN"]) == "ok"
    assert api.requests[-1]["Authorization"] == f"Bearer {TOKEN}"
    assert child.get(token=lead.env["TOKEN"]) == "foreign_credential"
    assert lead.get(token=child.env["TOKEN"]) == "foreign_credential"
    assert lead.delegate("empty-handed").env["TOKEN"] == ""


def test_a_delegation_is_in_the_journal(lead):
    lead.delegate("noted", budget={"requests": 3})
    row = lead.project.row(path="/delegates/noted")
    given = row.detail["delegated"]
    assert (row.agent, row.status, given["agent"]) == ("lead", 201, "lead/noted")
    assert row.detail["grant"]["budget"] == {"requests": 3}


@pytest.mark.parametrize(
    ("keys", "status", "words"),
    [
        ({"allow": ["books.test"]}, 403, "the host books.test, which lead does not have"),
        ({"secrets": ["payroll"]}, 403, "the secret payroll"),
        ({"budget": {"bytes": "11MB"}}, 403, "a budget of 11"),
        ({"ttl": "9h"}, 403, "a ttl of 9h"),
        ({"name": "Auditor"}, 403, "configured agent"),
        ({"name": "../auditor"}, 403, "is not an agent's name"),
        ({"name": 7}, 400, "needs a name"),
        ({"budget": None}, 400, "budget is empty"),
        ({"alow": []}, 400, "alow"),
        ({"ttl": "soon"}, 400, "ttl"),
        ({"deny": ["a.test"] * 9000}, 400, "65536 bytes"),
        ({"allow": [{"host": "a", "methods": ["GET"] * 50, "paths": ["/"] * 50}]}, 400, "pairs"),
    ],
)
def test_a_bad_order_is_refused_with_its_cause(lead, keys, status, words):
    answer = lead.order(**{"name": "greedy"} | keys)
    assert answer.status_code == status
    assert words in answer.json()["reason"]
    assert "greedy" not in [child["name"] for child in lead.me()["delegates"]]


def test_a_web_page_cannot_delegate(lead):
    order = {"name": "page", "allow": "inherit"}
    answer = lead.ask("POST", f"{DESK}/delegates", json=order, headers={"Origin": "https://a.test"})
    assert answer.status_code == 403


def test_ending_takes_the_descendants_and_using_the_name_again_resets_nothing(lead):
    child = lead.delegate("once", budget={"requests": 1})
    grandchild = child.delegate("below")
    assert grandchild.get() == "ok"
    assert grandchild.ask("DELETE", f"{DESK}/delegates/once").status_code == 400

    answer = lead.ask("DELETE", f"{DESK}/delegates/once")

    assert answer.json() == {"ended": ["lead/once", "lead/once/below"]}
    assert [each.ask("GET", DESK).status_code for each in (child, grandchild)] == [407, 407]
    assert lead.delegate("once", budget={"requests": 1}).get() == "budget_spent"


def test_depth_and_number_are_limited(tmp_path, ca, api):
    with serving(tmp_path, ca, api, {"delegation_depth": 2, "delegates": 3}) as lead:
        assert "2 deep" in lead.delegate("a").delegate("b").order("c").json()["reason"]
        brief = lead.delegate("brief", ttl="3s")
        assert "3 sub-agents" in lead.order("d").json()["reason"]
        wait_until(lambda: brief.get() == "chain_expired", "its ttl to pass")
        assert lead.delegate("d").get() == "ok"


def test_sub_agents_follow_a_reload_and_a_revoked_one_stays_out(tmp_path, ca, api):
    with serving(tmp_path, ca, api) as lead:
        heir, fixed = lead.delegate("heir"), lead.delegate("fixed", allow=[rule(api)])
        revoked, usurper = lead.delegate("revoked"), lead.delegate("usurper")
        assert revoked.get() == "ok"
        link = lead.project.row(path="/delegates/revoked").detail["delegated"]["link"]
        assert lead.project.exeat("revoke", "--link", link).returncode == 0
        wait_until(lambda: revoked.get() == "chain_revoked", "the revocation")

        config = copy.deepcopy(lead.project.config)
        config["agents"]["lead"]["allow"] = [rule(api, "/issues/**")]
        config["agents"]["usurper"] = {"parent": "lead"}
        assert "reloaded" in lead.served.reload(config)

        assert (heir.get("/issues/1"), heir.get("/repos/a")) == ("ok", "not_allowed")
        assert (fixed.get("/issues/1"), fixed.get("/repos/a")) == ("not_allowed", "not_allowed")
        assert revoked.get("/issues/1") == usurper.get("/issues/1") == "chain_expired"


def test_a_sub_agent_is_renewed_with_its_parent(tmp_path, ca, api):
    with serving(tmp_path, ca, api, ttl="4s") as lead:
        child = lead.delegate("lasting")
        time.sleep(4)
        assert child.get() == "ok"


def test_an_agent_cannot_stall_the_launcher_with_two_large_grants(lead, api):
    def rules(ends):
        return [rule(api) | {"paths": [f"/repos/{n}/{end}" for end in ends]} for n in range(20)]

    large = lead.delegate("large", allow=rules(range(100)))
    answer = large.order("larger", allow=rules(range(100, 200)))
    assert (answer.status_code, "too large to compare" in answer.text) == (400, True)
    assert large.order("small", allow=rules([1])).status_code == 201
    assert large.order("same").status_code == 201
