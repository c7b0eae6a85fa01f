import pytest
import yaml

from broker.minting import mint
from policies.errors import Code, ExeatError
from sidecar.config import UpstreamConfig
from sidecar.explain import explain
from tests.policies.asking import builtin_policy
from tests.support.brokers import agents
from tokenizer.config import SecretConfig

SECRETS = {"github": SecretConfig(source="env:TOKEN", env="TOKEN", hosts=["api.test"])}
UPSTREAM = UpstreamConfig(hosts={"wiki.test": "10.20.0.7"})
LEAD = {
    "allow": [
        *("wiki.test", "api.test", "10.0.0.1"),
        {"host": "git.test", "git": {"repos": "acme/app", "push": "refs/heads/agent/**"}},
        {"host": "db.test:5432", "protocol": "tcp"},
    ],
    "deny": {"host": "api.test", "paths": "/payroll/**"},
    "secrets": "github",
}


@pytest.fixture
def check(tmp_path):
    def check(method, url, lead=LEAD, child=None, **more):
        family = agents(lead=lead, child={"parent": "lead", **(child or {})})
        chain = mint(tmp_path, "acme", family, "child" if child else "lead")
        return explain(builtin_policy(), chain, SECRETS, UPSTREAM, method, url, **more)

    return check


async def test_each_link_has_its_say(check):
    child = {"allow": {"host": "api.test", "methods": "GET"}}

    async def links(method, url):
        found = await check(method, url, child=child)
        return found.allow, [(link.agent, link.summary, *link.rules) for link in found.links]

    assert await links("put", "https://api.test/") == (
        False,
        [("lead", "allows it", "allow[1]"), ("lead/child", "has no rule that allows it")],
    )
    assert await links("get", "https://API.test/payroll") == (
        False,
        [("lead", "denies it", "deny[0]"), ("lead/child", "allows it", "allow[0]")],
    )


@pytest.mark.parametrize(
    ("url", "more", "code"),
    [
        ("https://api.test/a b/é?q=1#top", {}, None),
        ("https://api.test", {"secrets": ["github"]}, None),
        ("http://api.test/", {"secrets": ["github"]}, Code.PLACEHOLDER_MISUSE),
        ("https://wiki.test/", {"secrets": ["github"]}, Code.PLACEHOLDER_MISUSE),
        ("https://wiki.test/", {}, Code.ADDRESS_NOT_ALLOWED),
        ("https://10.0.0.1/", {}, Code.ADDRESS_NOT_ALLOWED),
        ("https://git.test/acme/app.git", {"push": ["agent/fix"]}, None),
        ("https://git.test/acme/app.git", {"push": ["agent/fix", "main"]}, Code.NOT_ALLOWED),
        ("tcp://db.test:5432", {}, None),
        ("tcp://db.test", {}, Code.BAD_HOST),
        ("tls://api.test", {}, Code.TUNNEL_NOT_ALLOWED),
        ("https://api.test/%00", {}, Code.AMBIGUOUS_PATH),
    ],
)
async def test_it_gives_the_code_that_the_gate_would(check, url, more, code):
    refusal = (await check("GET", url, **more)).refusal
    assert (refusal and refusal.code) == code


@pytest.mark.parametrize(
    ("url", "more"),
    [
        ("https://new.test:8443/a,b/[c]/{d}:", {}),
        ("https://new.test/@scope%2Fname", {}),
        ("https://new.test/a**b", {}),
        ("http://new.test/", {}),
        ("https://[2606:4700::1111]/", {}),
        ("https://new.test/acme/app.git", {"push": ["main"]}),
        ("tcp://new.test:22", {}),
        ("tls://new.test", {}),
    ],
)
async def test_the_rule_in_the_hint_allows_the_request(check, url, more):
    hint = (await check("PUT", url, lead={}, **more)).refusal.hint
    rule = yaml.safe_load(hint[hint.index("{") :])
    assert (await check("PUT", url, lead={"allow": [rule]}, **more)).allow


async def test_a_password_or_a_query_is_not_repeated(check):
    for url in ("https://me:hunter2@api.test/", "https://api.test/%00?key=hunter2"):
        found = await check("GET", url)
        assert "hunter2" not in f"{found.request} {found.refusal}"


async def test_a_question_that_cannot_be_asked_says_why(check):
    with pytest.raises(ExeatError, match="is not a URL"):
        await check("GET", "api.test/")
    with pytest.raises(ExeatError, match="no secret named aws"):
        await check("GET", "https://api.test/", secrets=["aws"])
    with pytest.raises(ExeatError):
        raise (await check("GET", "tcp://[::1:22")).refusal
