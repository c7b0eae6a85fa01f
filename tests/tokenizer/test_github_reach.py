import pytest

from policies.grants import Grant
from policies.hosts import HostPattern
from tokenizer.kinds.github_reach import Reach

HOSTS = [HostPattern.parse("api.github.com"), HostPattern.parse("github.com")]
CEILING = dict.fromkeys(("contents", "issues", "pull_requests"), "write")
READ = dict.fromkeys(CEILING, "read")


def api(methods, *paths):
    return {"host": "api.github.com", "methods": methods, "paths": paths}


def git(*repos, push=()):
    return {"host": "github.com", "git": {"repos": repos, "push": push}}


@pytest.mark.parametrize(
    ("links", "repositories", "permissions"),
    [
        ([["api.github.com"]], None, CEILING),
        ([[git("Acme/App.git"), "example.com"]], ["app"], {"contents": "read"}),
        ([[git("acme/app", "other/x", push="refs/**")]], ["app"], {"contents": "write"}),
        ([[api("GET", "/repos/acme/**")]], None, READ),
        ([[api("GET", "/repos/acme/app", "/user")]], ["app"], {}),
        (
            [[api("POST", "/repos/acme/app/pulls")]],
            ["app"],
            {"pull_requests": "write", "contents": "read"},
        ),
        (
            [[api("PUT", "/repos/acme/app/pulls/*/merge")]],
            ["app"],
            {"pull_requests": "write", "contents": "write"},
        ),
        ([[{**api("POST", "/graphql"), "graphql": {"operations": "query"}}]], None, READ),
        # A child that claims more gains nothing, and one that claims less keeps less.
        ([[git("acme/app")], ["*"]], ["app"], {"contents": "read"}),
        ([["*.github.com"], [api("GET", "/repos/acme/app/**")]], ["app"], READ),
        ([[git("acme/web-*")], [git("acme/web-a", "acme/db")]], ["web-a"], {"contents": "read"}),
        ([[git("acme/a")], [git("acme/b")]], [], {"contents": "read"}),
        ([[git("other/app")]], [], {}),
        ([[]], [], {}),
    ],
)
def test_a_token_is_worth_what_every_link_allows(links, repositories, permissions):
    reach = Reach.of([Grant(allow=rules) for rules in links], HOSTS, "api.github.com")

    assert reach.repositories("ACME") == repositories
    assert reach.permissions("ACME", CEILING) == permissions | {"metadata": "read"}
