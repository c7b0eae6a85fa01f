"""What each capability grants is put to the real policy. No request is sent."""

import re
from pathlib import Path

import pytest

from broker.config import delegations
from exeat.capabilities.catalogue import names
from exeat.config import Config
from policies.builtin import WASM, Builtin
from policies.errors import ExeatError
from policies.grants import Grant
from policies.questions import Call, Intent, RefUpdate, Subject
from sidecar.gate import git
from sidecar.gate.messages import RequestHead
from sidecar.gate.parse import parse_request

DOCS = Path(__file__).parents[3] / "docs"
API, LAB = "https://api.github.com", "https://gitlab.com"
PUSH = "POST https://github.com/acme/app.git/git-receive-pack"
MIRRORS = """
registries:
  pypi:
    - {url: "https://mirror.test:8443/api/py/simple", downloads: "https://files.test/blobs"}
    - https://lab.test/projects/acme%2Fapp/pypi/simple
  npm: https://mirror.test/js
  apt: http://mirror.test/debian
"""


@pytest.fixture(scope="module")
def allows():
    policy, keys = Builtin(WASM.read_bytes(), None, 20), iter(range(10**6))

    def allows(grant, line):
        """`METHOD URL`, and then a GraphQL operation and field, or what is done to a ref."""
        method, url, *inside = line.split()
        request = parse_request(RequestHead(method.encode(), url.encode(), []), 65536)
        request.git = git.recognise(request)
        if request.git and inside:
            request.git = request.git._replace(updates=(RefUpdate(inside[1], inside[0]),))
        elif inside:
            request.intent = Intent(("graphql",), (Call("graphql", *inside),))
        return policy.decide(
            next(keys), Subject((("a", grant),)), request.question((), False)
        ).allow

    return allows


GRANTED = {
    "github-read": [
        f"GET {API}/repos/acme/app/pulls",
        f"POST {API}/graphql query repository",
        "GET https://github.com/acme/app.git/info/refs?service=git-upload-pack",
        "POST https://github.com/acme/app/git-upload-pack",
        "GET https://raw.githubusercontent.com/acme/app/main/README.md",
    ],
    "github-write": [
        f"GET {API}/user",
        f"POST {API}/repos/acme/app/pulls",
        f"POST {API}/repos/acme/app/pulls/7/reviews",
        f"POST {API}/graphql mutation createPullRequest",
        f"{PUSH} update refs/heads/main",
    ],
    "gitlab-read": [
        f"GET {LAB}/api/v4/projects/acme%2Fapp/issues",
        f"POST {LAB}/api/graphql query project",
        f"POST {LAB}/acme/team/app.git/git-upload-pack",
    ],
    "gitlab-write": [
        f"POST {LAB}/api/v4/projects/acme%2Fapp/merge_requests",
        f"POST {LAB}/acme/app.git/git-receive-pack create refs/heads/x",
    ],
    "openai": ["POST https://api.openai.com/v1/responses"],
    "anthropic": ["POST https://api.anthropic.com/v1/messages?beta=true"],
    "web-read": ["GET https://example.com/page", "HEAD http://example.com/"],
    "pypi": [
        "GET https://mirror.test:8443/api/py/simple/greeting/",
        "GET https://mirror.test:8443/api/py/packages/greeting.whl",
        "HEAD https://files.test/blobs/greeting.whl",
        "GET https://lab.test/projects/acme%2Fapp/pypi/simple/greeting/",
    ],
    "npm": [
        "GET https://mirror.test/js/@acme%2fgreeting",
        "POST https://mirror.test/js/-/npm/v1/security/advisories/bulk",
    ],
    "apt": ["GET http://mirror.test/debian/pool/main/g/g%2b%2b_1%7e2.deb"],
}
WITHHELD = {
    "github-read": [
        f"POST {API}/repos/acme/app/issues",
        f"POST {API}/graphql mutation addComment",
        f"POST {API}/graphql",
        f"{PUSH} create refs/heads/x",
        "GET http://api.github.com/user",
        "GET https://camo.githubusercontent.com/x",
    ],
    "github-write": [
        f"DELETE {API}/repos/acme/app",
        f"PATCH {API}/repos/acme/app",
        *(f"POST {API}/repos/acme/app/{end}" for end in ("keys", "hooks", "transfer", "releases")),
        *(f"POST {API}/{end}" for end in ("gists", "user/keys", "user/repos")),
        f"PUT {API}/repos/acme/app/collaborators/stranger",
        f"PUT {API}/repos/acme/app/pulls/7/merge",
        f"POST {API}/repos/acme/app/pulls/7/reviews/../../../keys",
        f"POST {API}/graphql mutation archiveRepository",
        f"{PUSH} delete refs/heads/main",
        f"{PUSH} create refs/tags/v1",
        "POST https://gist.github.com/acme/0a1b.git/git-receive-pack create refs/heads/x",
    ],
    "gitlab-read": [f"POST {LAB}/api/graphql mutation createIssue"],
    "gitlab-write": [
        f"DELETE {LAB}/api/v4/projects/7",
        f"PUT {LAB}/api/v4/projects/acme%2Fapp",
        *(f"POST {LAB}/api/v4/projects/7/{end}" for end in ("hooks", "deploy_keys", "snippets")),
    ],
    "openai": ["POST https://api.openai.com/v1/files"],
    "anthropic": ["GET https://api.anthropic.com/v1/organizations/api_keys"],
    "web-read": ["POST https://example.com/", "GET https://example.com:8443/"],
    "code-execution": ["GET https://example.com/"],
    "pypi": [
        "POST https://mirror.test:8443/api/py/",
        "PUT https://files.test/blobs/greeting.whl",
        "GET https://mirror.test:8443/api/admin",
        "GET https://mirror.test/api/py/simple/",
    ],
    "npm": [
        "PUT https://mirror.test/js/greeting",
        "DELETE https://mirror.test/js/greeting/-rev/1",
        "POST https://mirror.test/js/-/npm/v1/tokens",
    ],
    "apt": ["PUT http://mirror.test/debian/incoming/a.deb", "GET http://mirror.test/other"],
}


@pytest.mark.parametrize("name", names())
def test_what_each_grants(read, allows, name):
    grant = read(MIRRORS).grant_from({"capabilities": [name]})
    granted = GRANTED.get(name, [])
    assert [line for line in (*granted, *WITHHELD[name]) if allows(grant, line)] == granted
    assert (grant.deny, grant.secrets) == ((), ())
    assert f"`{name}`" in (DOCS / "capabilities.md").read_text()


TEAM = """
capabilities:
  wiki: {allow: wiki.test, deny: {host: wiki.test, paths: /hr/**}, capabilities: research}
  research: {capabilities: [wiki, anthropic], ask: {host: wiki.test, methods: POST}}
  anthropic: {allow: gateway.test}
agents:
  helper: {parent: lead, allow: inherit, capabilities: openai}
  lead: {allow: own.test, capabilities: research}
"""


def test_a_teams_own_include_others_and_replace_shipped_ones(read):
    config = read(TEAM)
    (_, lead, _), (_, helper, _) = delegations(config.agents, "helper")
    assert [rule.host for rule in lead.allow] == ["own.test", "wiki.test", "gateway.test"]
    assert (lead.deny[0].paths, lead.ask[0].methods) == (("/hr/**",), ("POST",))
    assert helper.allow[:3] == lead.allow
    [warning] = config.warnings
    assert "helper claims the host api.openai.com, beyond what lead has" in warning


@pytest.mark.parametrize("service", ["github", "gitlab"])
def test_a_reader_narrows_a_writer_and_not_the_reverse(read, service):
    tree = "agents: {{a: {{capabilities: {}}}, b: {{parent: a, capabilities: {}}}}}"
    assert read(tree.format(f"{service}-write", f"{service}-read")).warnings == ()
    assert "a push to" in read(tree.format(f"{service}-read", f"{service}-write")).warnings[0]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("agents:\n  a: {capabilities: [github-raed]}", r":3: .*did you mean github-read\?"),
        ("capabilities: {a: {capabilities: nothing}}", "there is no capability 'nothing'"),
        ("capabilities: {a: {secrets: [x]}}", "capabilities.a.secrets"),
        ("registries: {pip: https://a.test}", "registries.pip: unknown key"),
        ("registries: {npm: a.test}", "write a URL like"),
        ("registries: {npm: 'https://me:12/hunter2@a.test'}", r"write a URL like \S+$"),
    ],
)
def test_mistakes_are_named(read, text, said):
    with pytest.raises(ExeatError, match=said):
        read(text)


def test_capabilities_count_toward_the_limit_on_rules(read):
    hosts = ", ".join(f"h{number}.test" for number in range(1000))
    with pytest.raises(ExeatError, match="allow has over 1000 rules"):
        read(f"agents: {{a: {{capabilities: openai, allow: [{hosts}]}}}}")


def test_a_grant_written_at_run_time():
    parent = Grant(allow=["a.test"], secrets=["key"])
    asked = {"allow": "inherit", "capabilities": ["web-read"], "budget": {"bytes": "1MB"}}
    grant = Config("p").grant_from(asked, parent)
    assert [rule.host for rule in grant.allow] == ["a.test", "*"]
    assert (grant.secrets, grant.budget.bytes) == ((), 10**6)
    assert Config("p").grant_from({}, parent) == Grant()


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ({"alow": []}, r"alow: unknown key; did you mean allow\?"),
        ({"parent": "root"}, "parent: unknown key"),
        ({"allow": [{"host": "a.test", "method": "GET"}]}, r"allow\[0\].method: .* methods\?"),
        ({"allow": "inherit"}, "needs a parent"),
        ({"allow": 7}, "allow: this must be a list"),
        ({"capabilities": ["pypy"]}, r"did you mean pypi\?"),
        ({"\x1b[2J": 1}, r"^\[2J: unknown key"),
        ([], "must be keys and values"),
    ],
)
def test_a_bad_grant_is_explained(data, said):
    with pytest.raises(ExeatError, match=said):
        Config("p").grant_from(data)


def test_allow_takes_capabilities_beside_hosts():
    [agent] = Config.ad_hoc(["web-read,intranet"]).agents.values()
    assert [rule.host for rule in agent.allow] == ["intranet", "*"]


def test_variables_go_only_to_a_chain_that_reaches_the_registry(read):
    config = read(MIRRORS)
    both, python = (config.grant_from({"capabilities": c}) for c in (["pypi", "npm"], ["pypi"]))
    assert config.client_settings([both])["npm_config_registry"] == "https://mirror.test/js/"
    narrowed = config.client_settings([python, both])
    assert narrowed["UV_DEFAULT_INDEX"] == "https://mirror.test:8443/api/py/simple/"
    assert "npm_config_registry" not in narrowed
    assert config.client_settings([Grant(allow="*")]) == config.client_settings([]) == {}


@pytest.mark.parametrize(
    ("written", "some_range"),
    [
        ("https://mirror.example.com/", "10.0.0.0/8"),
        ("http://mirror.internal:8081/", "10.0.0.0/8"),
        ("http://nexus/", "10.0.0.0/8"),
        ("http://10.1.2.3:3141/", "10.1.2.3/32"),
        ("http://mirror.example.com/", None),
        ("{url: 'https://mirror.example.com/', addresses: []}", None),
    ],
)
def test_a_mirror_may_be_private_only_where_something_vouches(read, written, some_range):
    [rule] = read(f"registries:\n  apt: {written}").grant_from({"capabilities": "apt"}).allow
    assert next(iter(rule.addresses), None) == some_range
    assert not any(each.startswith(("127.", "169.254.")) for each in rule.addresses)


@pytest.mark.parametrize("page", ["capabilities", "intent"])
def test_the_manuals_examples_load_without_warnings(read, page):
    examples = re.findall(r"```yaml\nversion: 1\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.S)
    assert {read(example).warnings for example in examples} == {()}
