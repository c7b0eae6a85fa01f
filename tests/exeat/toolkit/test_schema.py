import json
import re

import pytest
import yaml
from jsonschema import Draft202012Validator

from exeat.config import load
from exeat.toolkit.schema import config_schema
from policies.errors import ExeatError
from tests.support.authors import author as author
from tests.support.programs import ROOT


@pytest.fixture(scope="module")
def editor():
    return Draft202012Validator(config_schema())


def test_it_is_a_schema_that_describes_every_key(author):
    schema = json.loads(author.exeat("policy", "schema"))
    Draft202012Validator.check_schema(schema)
    for name, model in {"the top level": schema, **schema["$defs"]}.items():
        keys = next(each for each in (model, *model.get("anyOf", ())) if "properties" in each)
        assert not [key for key, it in keys["properties"].items() if "description" not in it], name


def test_it_takes_every_configuration_that_the_project_shows(editor):
    texts = [path.read_text() for path in ROOT.glob("examples/*/exeat.yaml")]
    texts.append((ROOT / "exeat/starter.yaml").read_text())
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        blocks = re.findall(r"```yaml.*\n((?:#.*\n)*version: 1\b[^`]*)```", page.read_text())
        texts += [block for block in blocks if "\ncases:" not in block]
    assert len(texts) > 8
    for text in texts:
        editor.validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    "text",
    [
        "agents: {a: {allow: a.test, deny: {host: a.test, methods: put}, secrets: }}",
        "agents: {a: {allow: [{host: 'a.test:22', protocol: TCP, http2: 'yes'}]}}",
        "agents: {a: {ttl: 60}, b: {parent: a, allow: inherit, ttl: 1m}}",
        "agents: {a: {budget: {bytes: 5 mb, requests: 5k, per: Day}, task_budget: {bytes: 9}}}",
        "agents: {a: {allow: {host: a.test, paths: /g, graphql: {operations: Query}}}}",
        "project: 2030\nsecrets:\npolicy:\nlimits: {connections: '5', header_bytes: 8KiB}",
        "secrets: {s: {preset: github, source: 'env:S'}}",
        "approvals: {webhook: 'https://a.test'}\nregistries: {npm: 'https://a.test'}",
        "policy: {rego: a, shadow: [b], opa_url: 'https://a.test', opa_token: 'env:A'}",
        "issuers: {ci: {keys: ci.pub, hosts: a.test}}\nupstream: {hosts: {a.test: 10.0.0.1}}",
    ],
)
def test_it_is_as_lenient_as_the_loader(author, editor, text):
    author.write("exeat.yaml", f"version: 1\n{text}")
    load()
    editor.validate(yaml.safe_load(f"version: 1\n{text}"))


@pytest.mark.parametrize(
    "text",
    [
        "version: 2",
        "agents: {}",
        "version: 1\nagent: {}",
        "version: 1\nagents: {a: {denny: [a.test]}}",
        "version: 1\nagents: {a/b: {}}",
        "version: 1\nagents: {a: {allow: [{host: a.test, method: GET}]}}",
        "version: 1\nagents: {a: {allow: [{methods: GET}]}}",
        "version: 1\nagents: {a: {deny: [{host: a.test, addresses: 10.0.0.1}]}}",
        "version: 1\nagents: {a: {budget: {bytes: 1, per: week}}}",
        "version: 1\nsecrets: {s: {env: S, hosts: a.test}}",
        "version: 1\nsecrets: {s: {source: 'env:S', env: S, hosts: a.test, header: X}}",
        "version: 1\nissuers: {ci: a.test}",
        "version: 1\nlimits: {connections: many}",
    ],
)
def test_it_refuses_what_the_loader_refuses(author, editor, text):
    author.write("exeat.yaml", text)
    with pytest.raises(ExeatError):
        load()
    assert not editor.is_valid(yaml.safe_load(text))
