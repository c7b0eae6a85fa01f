import dataclasses
import hashlib
import re
from pathlib import Path

import pytest

from exeat.config import Config, load
from exeat.config.document import MAX_BYTES
from exeat.config.model import ConfigFile
from policies.errors import ExeatError

CLEAN = """\
version: 1
project: acme
secrets:
  github:
    source: env:REAL_TOKEN
    env: GITHUB_TOKEN
    hosts: [api.github.com]
agents:
  lead:
    allow:
      - host: api.github.com
        methods: [GET]
        paths: [/repos/acme/**]
      - host: "*.example.com"
    secrets: [github]
    budget: {bytes: 50MB}
    ttl: 90m
  reviewer:
    parent: lead
    allow: inherit
"""
TOKEN = "ghp_" + "R3alT0ken" * 4


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content):
        Path("exeat.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return load()

    return read


@pytest.fixture
def complaint(read):
    def complaint(content):
        with pytest.raises(ExeatError) as caught:
            read(content)
        return str(caught.value)

    return complaint


def edited(old, new):
    assert old in CLEAN
    return CLEAN.replace(old, new, 1)


def meaning(config):
    return dataclasses.replace(config, digest="")


def test_a_clean_file(read, tmp_path):
    config = read(CLEAN)
    assert config.path == tmp_path / "exeat.yaml"
    assert config.digest == hashlib.sha256(CLEAN.encode()).hexdigest()
    assert config.project == "acme"
    assert config.agents["lead"].budget.bytes == 50_000_000
    assert config.agent_path("reviewer") == "lead/reviewer"
    assert config.warnings == ()


SAME = {
    "BOM": CLEAN.encode("utf-8-sig"),
    "two BOMs": ("\ufeff" + CLEAN).encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "UTF-32": CLEAN.encode("utf-32"),
    "Latin-1 in a comment": ("# caf\xe9\n" + CLEAN).encode("latin-1"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "no-break spaces": CLEAN.replace(" ", "\xa0"),
    "document markers": f"---\n{CLEAN}---\n",
    "lower-case methods": edited("[GET]", "[get]"),
    "one string for a list": edited("[GET]", "GET").replace("[github]", "github"),
    "a bare host for a rule": edited('host: "*.example.com"', '"*.example.com"'),
    "50 mb": edited("50MB", "50 mb"),
    "plain bytes": edited("50MB", "50000000"),
    "1h30m": edited("90m", "1h30m"),
    "upper-case host": edited("host: api.github.com", "host: API.GitHub.com."),
    "quoted version": edited("version: 1", 'version: "1"'),
    "an empty section": CLEAN + "policy:\nupstream:\n",
    "an anchor": edited("[api.github.com]", "[&api api.github.com]").replace(
        "host: api.github.com", "host: *api"
    ),
    "a merge": edited("{bytes: 50MB}", "{<<: [{bytes: 1MB, per: day}, {per: hour}], bytes: 50MB}"),
}


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_a_file_as_people_save_it_means_the_same(read, content):
    assert meaning(read(content)) == meaning(read(CLEAN))


def test_binary_sizes(read):
    assert read(edited("50MB", "1.5GiB")).agents["lead"].budget.bytes == 3 * 2**29


@pytest.mark.parametrize("name", ["no", "on", "007", "1e3", "2024-01-01", "1_000"])
def test_yaml_makes_no_guesses(read, name):
    config = read(f"version: 1\nproject: {name}\nagents:\n  {name}: {{}}\n  b: {{parent: {name}}}")
    assert (config.project, config.agent_path("b")) == (name, f"{name}/b")


WRONG = [
    (edited("    allow:", "    alow:"), r":10: agents.lead.alow: .*did you mean allow\?"),
    (edited("methods:", "method:"), r":12: agents.lead.allow\[0\].method: .*mean methods\?"),
    (edited("    hosts:", "    host:"), r"^exeat.yaml:7: .*did you mean hosts\?$"),
    (edited("    ttl: 90m", "    paths: [/a]"), r":17: .*under allow, indent it more"),
    (edited("        methods: [GET]", "        ttl: 1h"), r":12: .*indent it less"),
    (edited("parent: lead", "parent: leed"), r":19: agents.reviewer.parent: .*mean lead\?"),
    (edited("[github]", "[gihtub]"), r":15: agents.lead.secrets\[0\]: .*mean github\?"),
    (edited("    ttl: 90m", "    parent: reviewer"), r"lead.*reviewer"),
    (edited("    ttl: 90m", "    allow: []"), r":17: agents.lead.allow: .*already on line 10"),
    (edited("parent: lead", "parent:"), r":19: agents.reviewer.parent: this is empty"),
    (edited("{bytes: 50MB}", ""), r":16: agents.lead.budget: this is empty"),
    (edited("90m", "1:30"), r":17: agents.lead.ttl: '1:30' is not a duration"),
    (edited("50MB", "lots"), r":16: agents.lead.budget.bytes: .*like 500MB"),
    (edited("50MB", "1,500MB"), r":16: .*no comma in a number"),
    (edited("bytes: 50MB", "bytes:50MB"), r":16: .*colon needs a space"),
    (edited('"*.example.com"', "*.example.com"), r":14: .*needs quotes"),
    (edited('"*.example.com"', "*"), r":14: .*needs quotes"),
    (edited('"*.example.com"', "[::1]:80"), r":14: .*IPv6 host needs quotes"),
    (edited('"*.example.com"', "\u201c*.example.com\u201d"), r"^exeat.yaml:14: .*curly quotes"),
    (edited('"*.example.com"', "https://a.example/v1"), r":14: .*host: a.example, and paths"),
    (edited('"*.example.com"', ""), r":14: agents.lead.allow\[1\].host: this is empty"),
    (edited('"*.example.com"', "{{ host }}"), r":14: .*not filled in"),
    (edited("    ttl", "\tttl"), r":17: .*tabs"),
    (edited("    ttl", "   ttl"), r":17: .*indentation"),
    (edited("[GET]", "[GET"), r":12: .*missing \]"),
    (edited("acme/**", "ac\u200bme/**"), r":13: .*U\+200B"),
    (edited("acme/**", "caf\xe9").encode("latin-1"), r":13: .*not valid UTF-8"),
    (edited("    ttl", "    # note\u2028    ttl"), r":17: .*U\+2028"),
    (edited("    ttl", "    # note\r    ttl"), r":17: .*U\+000D"),
    (edited("    ttl", "<<<<<<< HEAD\n    ttl"), r":17: .*merge conflict"),
    (edited("acme\n", "!!python/name:os.system\n"), r":2: .*tags"),
    (edited("acme\n", "my project\n"), r":2: project: a name is"),
    (edited("version: 1", "version: 2\nnew_key: 1"), r"^exeat.yaml:1: .*version 2.*upgrade exeat$"),
    (edited("version: 1", "version: one"), r":1: .*write version: 1"),
    (edited("version: 1\n", ""), r"add version: 1"),
    (CLEAN + "---\n" + CLEAN, r":22: a second document"),
    (CLEAN + "limits: {connections: 0}", r":21: limits.connections: this must be 1 or more"),
    (CLEAN + 'upstream: {ca_file: "a\\0"}', r":21: upstream.ca_file: .*U\+0000"),
    ("# nothing\n", r"is empty; `exeat init`"),
    ("- a\n- b\n", r"not keys and values"),
    ("version: 1\nagents: &a {x: *a}", r":2: this alias has no anchor"),
    ("a: " + "[" * 40 + "]" * 40, r"nested more than 32 deep"),
    ("#" * (MAX_BYTES + 1), r"the limit for a configuration"),
    (b"\x89PNG\r\n\x1a\n\x00\x00", r"plain UTF-8 text"),
]


@pytest.mark.parametrize(("content", "message"), WRONG, ids=[message for _, message in WRONG])
def test_a_mistake_is_named_with_its_line_and_fix(complaint, content, message):
    assert re.search(message, complaint(content))


def test_an_alias_bomb_is_refused_unexpanded(complaint):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 30)]
    assert "aliases expanded" in complaint("\n".join(["a0: &a0 [x]", *levels]))


def test_every_problem_is_reported_at_once_in_file_order(complaint):
    text = edited("50MB", "lots").replace("parent: lead", "parent: x").replace("paths", "path")
    assert re.findall(r"exeat.yaml:(\d+)", complaint(text)) == ["13", "16", "19"]


@pytest.mark.parametrize("secret", [TOKEN, "0123456789abcdef" * 2, "sk-ant-api03-" + "aB_3-" * 9])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("env:REAL_TOKEN", "{}"),
        ("env:REAL_TOKEN", '"{}'),
        ("env:REAL_TOKEN", "{}: x: y"),
        ("env: GITHUB_TOKEN", "env: GITHUB_TOKEN={}"),
        ("    env:", "    value: {}\n    env:"),
        ("    env:", "    {}: x\n    env:"),
        ("[github]", "[{}]"),
        ("50MB", "{}"),
        ("parent: lead", "parent: {}"),
        ('"*.example.com"', "https://me:{}@github.com/acme"),
    ],
)
def test_a_pasted_secret_is_never_repeated(complaint, old, new, secret):
    assert secret[-12:] not in complaint(edited(old, new.format(secret)))


def test_a_child_that_claims_more_loads_with_a_warning(read):
    [warning] = read(edited("allow: inherit", "allow: [other.example]")).warnings
    assert "reviewer" in warning
    assert "other.example" in warning


def test_two_secrets_may_share_a_variable_but_not_in_one_agent(read, complaint):
    second = "  other: {source: 'env:X', env: GITHUB_TOKEN, hosts: a.example}\nagents:"
    text = edited("agents:", second)
    assert read(text).secrets.keys() == {"github", "other"}
    assert "set the same variable" in complaint(text.replace("[github]", "[github, other]"))


def test_paths_are_relative_to_the_file(tmp_path):
    (tmp_path / "exeat.yaml").write_text("version: 1\npolicy: {rego: org}")
    assert load(tmp_path / "exeat.yaml").policy.rego == (tmp_path / "org",)


def test_a_missing_file_points_at_its_neighbour(tmp_path):
    (tmp_path / "exeat.yml").touch()
    with pytest.raises(ExeatError, match=r"rename .*exeat\.yml"):
        load(tmp_path / "exeat.yaml")


def test_folders_with_one_name_are_different_projects(tmp_path):
    for owner in ("mine", "theirs"):
        (tmp_path / owner / "my app").mkdir(parents=True)
        (tmp_path / owner / "my app/exeat.yaml").write_text("version: 1")
    (tmp_path / "link").symlink_to(tmp_path / "mine/my app")
    mine, theirs, linked = (
        load(tmp_path / folder / "exeat.yaml").project
        for folder in ("mine/my app", "theirs/my app", "link")
    )
    assert mine.startswith("my-app-")
    assert mine == linked != theirs


@pytest.mark.parametrize(
    ("typed", "host", "addresses"),
    [
        ("Example.com", "example.com", ()),
        ("*.example.com", "*.example.com", ()),
        ("https://me:pw@example.com:8443/a?next=http://b", "example.com:8443", ()),
        ("localhost:3000", "localhost:3000", ("127.0.0.1/32", "::1/128")),
        ("http://10.1.2.3/", "10.1.2.3", ("10.1.2.3/32",)),
        ("[::1]:80", "[::1]:80", ("::1/128",)),
    ],
)
def test_ad_hoc_hosts(typed, host, addresses):
    [agent] = Config.ad_hoc([typed]).agents.values()
    assert [(rule.host, rule.addresses) for rule in agent.allow] == [(host, addresses)]


@pytest.mark.parametrize("typed", ["", "a b", "10.0.0.0/8", "exa*mple.com"])
def test_a_bad_ad_hoc_host_is_named(typed):
    with pytest.raises(ExeatError, match="--allow"):
        Config.ad_hoc([typed])


def test_choosing_an_agent(read):
    config = read(CLEAN)
    assert config.choose_agent("reviewer") == "reviewer"
    with pytest.raises(ExeatError, match=r"did you mean reviewer\?"):
        config.choose_agent("reveiwer")
    with pytest.raises(ExeatError, match="the agents are lead, reviewer"):
        config.choose_agent(None)


MANUAL = (Path(__file__).parents[2] / "docs/configuration.md").read_text()


@pytest.mark.parametrize("example", re.findall(r"```yaml\n(.*?)```", MANUAL, re.S), ids=len)
def test_the_manuals_examples_load_without_warnings(read, example):
    assert read(example).warnings == ()


def test_the_manual_has_every_key():
    schema = ConfigFile.model_json_schema(mode="serialization")
    models = [schema, *schema["$defs"].values()]
    keys = {key for model in models for key in model.get("properties", ())}
    assert {"other_credentials", "alphabet", "idle_timeout"} < keys
    pages = "".join(page.read_text() for page in (Path(__file__).parents[2] / "docs").glob("*.md"))
    assert {key for key in keys if f"`{key}`" not in pages} == set()


@pytest.mark.parametrize(
    ("more", "said"),
    [
        ("issuers: {local: {jwks: keys.json}}", "this machine's own name"),
        ("issuers: {ci: {jwks: keys.json, secrets: [gitlab]}}", "not the name of a secret"),
        ("approvals: {webhook: {url: 'https://a.test', secret: hook}}", "not the name of a secret"),
        ("approvals: {webhook: {url: 'https://a.test', secret: github}}", "may not be granted"),
    ],
)
def test_issuers_and_approvals_are_checked_against_the_rest(read, more, said):
    with pytest.raises(ExeatError, match=said):
        read(f"{CLEAN}{more}\n")
