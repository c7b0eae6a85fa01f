import re

import pytest

from exeat.toolkit.findings import Check
from tests.support.authors import author as author
from tests.support.programs import ROOT, program

SECRET = 'secrets: {s: {source: "env:S", env: S, hosts: [%s]}}'
GIT = "{host: a.test, git: {repos: acme/app}}"


def family(parent, child):
    return f"agents:\n  p: {{{parent}}}\n  c: {{parent: p, {child}}}"


def agent(keys):
    return f"agents: {{a: {{{keys}}}}}"


def allow(*rules):
    return agent(f"allow: [{', '.join(rules)}]")


# For each rule, files that it must report and near misses that it must not.
GRANTS = {
    "unreachable-rule": (
        [
            family("allow: a.test", "allow: b.test"),
            family("allow: a.test", "allow: a.test:8443"),
            family("allow: {host: a.test, methods: GET}", "allow: {host: a.test, methods: PUT}"),
            family("allow: {host: a.test, paths: /a/**}", "allow: {host: a.test, paths: /b/*}"),
            family("allow: a.test, deny: a.test", "allow: a.test:443").replace(
                "allow: a.test,", 'allow: "*.test",'
            ),
            family(f"allow: {GIT}", "allow: {host: a.test, git: {repos: acme/other}}"),
        ],
        [family('allow: "*.a.test"', "allow: b.a.test"), family("allow: a.test", "allow: inherit")],
    ),
    "beyond-parent": (
        [family("allow: {host: a.test, paths: /*/x}", "allow: {host: a.test, paths: /a/**}")],
        [family("allow: a.test", f"allow: {GIT}")],
    ),
    "shadowed-rule": (
        [
            allow("a.test", "a.test"),
            allow("{host: b.a.test, methods: GET}", '"*.a.test"'),
            agent("allow: {host: a.test, paths: /A/b}, deny: {host: a.test, paths: /a/**}"),
            agent("deny: [a.test, {host: a.test, methods: PUT}]"),
        ],
        [
            allow("a.test:443", "a.test:8443"),
            allow('"*.a.test"', "{host: b.a.test, addresses: 10.0.0.0/8}"),
            allow("a.test", "{host: a.test, paths: /x, http2: true}"),
            agent("allow: a.test, deny: a.test:80"),
            agent(f"allow: {GIT}, deny: {{host: a.test, git: {{repos: acme/app, push: refs/**}}}}"),
        ],
    ),
    "idle-ask": (
        [agent("allow: {host: a.test, methods: GET}, ask: {host: a.test, methods: DELETE}")],
        [agent('allow: "*.a.test", ask: {host: b.a.test, methods: DELETE}')],
    ),
    "defeated-restriction": (
        [
            allow(GIT, "a.test"),
            allow(GIT, "{host: a.test, methods: POST, paths: /acme/**}"),
            allow("{host: a.test, paths: /mcp, mcp: {tools: search}}", "a.test"),
            allow("{host: a.test, paths: /graphql, graphql: {operations: query}}", "a.test"),
        ],
        [
            allow(GIT, "{host: a.test, methods: GET}"),
            allow(GIT, "{host: a.test, paths: /acme/app/releases/*.tgz}"),
            allow("{host: a.test, paths: /mcp, mcp: {tools: a}}", "{host: a.test, paths: /v1/**}"),
        ],
    ),
    "unusable-secret": (
        [
            f"{SECRET % 'b.test'}\n{agent('allow: a.test, secrets: s')}",
            f"{SECRET % 'a.test'}\n{agent('allow: a.test:80, secrets: s')}",
            f"{SECRET % 'a.test'}\n{family('allow: a.test', 'allow: inherit, secrets: s')}",
            f"{SECRET % 'a.test'}\n{allow('a.test')}",
        ],
        [
            f"{SECRET % 'b.test, a.test'}\n{agent(f'allow: {GIT}, secrets: s')}",
            f"{SECRET % 'a.test'}\nupstream: {{proxy: {{url: 'http://a.test', credentials: s}}}}",
        ],
    ),
    "public-suffix": (
        [
            allow('"*.co.uk"'),
            allow('"*.github.io"'),
            "capabilities: {mine: {allow: ['*.com']}}",
            f"{SECRET % repr('*.pages.dev')}\n{agent('allow: acme.pages.dev, secrets: s')}",
        ],
        [allow('"*.acme.co.uk"', '"*.internal"', "acme.github.io")],
    ),
    "open-host": (
        [
            allow('"*"'),
            allow("pastebin.com"),
            allow('"*.amazonaws.com"'),
            allow("{host: storage.googleapis.com, methods: GET}"),
            allow("{host: hooks.slack.com, paths: /services/**}"),
            allow("{host: api.github.com, methods: POST}"),
            allow('{host: github.com, git: {repos: "*/*", push: refs/**}}'),
        ],
        [
            allow("acme.s3.amazonaws.com", "{host: storage.googleapis.com, paths: /acme/**}"),
            allow("{host: hooks.slack.com, paths: /services/T1/**}"),
            agent("allow: api.github.com, deny: {host: api.github.com, paths: /gists/**}"),
        ],
    ),
}

REGO = """\
package exeat.org

import data.exeat.lib
import input.request as r

request := input.request
writes := {"PUT", "patch"}
is_get(x) if x.methd == "GET" # unknown-field
deny contains 1 if input.request.metod == "GET" # unknown-field
deny contains 2 if r.hots == "a.test" # unknown-field
deny contains 3 if request.pth == "/" # unknown-field
deny contains 4 if is_get(request)
deny contains 5 if { every link in input.chain { link.nme == "a" } } # unknown-field
deny contains 6 if object.get(input, ["agent", "trst"], "") == "" # unknown-field
deny contains 7 if r.host in data.lists.blockd # unknown-field
deny contains 8 if r.port == "443" # wrong-type
deny contains 9 if r.method == "delete" # impossible-value
deny contains 10 if request.method in writes # impossible-value
deny contains 11 if writes[r.method] # impossible-value
deny contains 12 if { some each in r.git.refs; each.action == "remove" } # impossible-value
deny contains 13 if r.host in data.lists.blocked # impossible-value
deny contains 14 if r.protocol != "HTTPS" # impossible-value
deny contains 0 if { r.method = m; m == "post" } # impossible-value
deny contains 15 if lib.is_put(r.method)
deny contains 16 if glob.match("/a/*", ["/"], r.path) # glob-match

# None of these is wrong, nor is glob.match or input.nope in a comment.
by_name[link.name] := link.path if some link in input.chain
level := "high" if r.port == 22
else := "low"
deny contains 17 if lower(r.method) == "delete"
deny contains 18 if { r := {"method": "get"}; r.method == "get"; by_name.lead == level }
deny contains 19 if { r.host in {"::1", "a.test"}; input.agent.task == null; r.path == "" }
deny contains 20 if data.lists.owners[r.host] == input.sandbox.launched_by
deny contains $"{r.host} is closed" if count([x | some x in input.secrets; x == "a"]) > 0
deny contains 21 if r.method == "get" # exeat-lint: ignore impossible-value
"""


@pytest.fixture
def lint(author):
    def lint(text, *words, exits=1):
        author.write("exeat.yaml", f"version: 1\n{text}\n")
        return author.rows("policy", "lint", *words, exits=exits)

    return lint


@pytest.mark.parametrize("rule", GRANTS)
def test_a_rule_finds_its_mistakes_and_no_near_miss(lint, rule):
    wrong, right = GRANTS[rule]
    for text in wrong:
        assert [row["rule"] for row in lint(text)] == [rule], text
    for text in right:
        assert lint(text, exits=0) == []


def test_each_mistake_in_rego_is_found_on_its_line(author, lint):
    program("opa")
    author.write("org/main.rego", REGO)
    author.write("org/lib.rego", 'package exeat.lib\n\nis_put(method) if method == "put"\n')
    author.write("org/lists/data.yaml", "blocked: ['*.a.test']\nowners: {a.test: root}")
    marked = [
        ("org/main.rego", number, found[1])
        for number, line in enumerate(REGO.splitlines(), start=1)
        if (found := re.search(r" # ([a-z-]+)$", line))
    ]
    rows = lint("policy: {rego: org}")
    assert [(row["file"], row["line"], row["rule"]) for row in rows] == [
        ("org/lib.rego", 3, "impossible-value"),
        *marked,
    ]
    assert rows[1]["fix"] == "did you mean method?"


def test_glob_match_is_sound_on_a_server(author, lint):
    program("opa")
    author.write("a.rego", 'package exeat.org\ndeny contains 1 if glob.match("a", [], "b")')
    assert lint("policy: {opa_url: 'https://opa.test'}", "--rego", "a.rego", exits=0) == []


def test_rego_that_does_not_parse_is_an_error_and_not_a_finding(author):
    program("opa")
    author.write("exeat.yaml", "version: 1\npolicy: {rego: org}")
    author.write("org/a.rego", "package exeat.org\n\ndeny contains {")
    assert "does not compile: org/a.rego:3" in author.exeat("policy", "lint", exits=2)


def test_a_finding_has_its_line_and_fix_and_can_be_accepted(author):
    author.write(
        "exeat.yaml",
        """
        version: 1
        agents:
          lead:
            allow:
              # exeat-lint: ignore shadowed-rule, open-host
              - paste.rs
              - pastebin.com  # exeat-lint: ignore open-host
              - webhook.site  # exeat-lint: ignore public-suffix
        """,
    )
    assert author.exeat("policy", "lint", exits=1).splitlines() == [
        "exeat.yaml:8: open-host: this reaches a webhook service, where anyone can publish or "
        "collect data",
        "  fix: confine it to your own names, paths or methods, or remove it",
        "1 finding",
    ]
    assert author.exeat("policy", "lint", "--ignore", "open-host") == "no findings\n"


def test_the_starter_is_clean_with_or_without_its_secret(author):
    author.exeat("init")
    assert author.exeat("policy", "lint") == "no findings\n"
    text = (author.folder / "exeat.yaml").read_text()
    author.write(
        "exeat.yaml", re.sub(r"# (secrets:|  github:|    (source|env|hosts|git):)", r"\1", text)
    )
    assert author.exeat("policy", "lint") == "no findings\n"


def test_one_id_names_a_rule_its_test_and_its_doc_entry():
    guide = (ROOT / "docs/policy-guide.md").read_text().partition("## Lint rules")[2]
    assert re.findall(r"^\| `([a-z-]+)` \|", guide, re.MULTILINE) == list(Check)
    assert {*GRANTS, *re.findall(r" # ([a-z-]+)$", REGO, re.MULTILINE)} == set(Check)
