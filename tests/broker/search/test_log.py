from dataclasses import asdict

import orjson
import pytest

from bench.journals import fill
from broker.audit import AUDIT_FIELDS, audit_rows, segment_files
from broker.scope import Scope
from broker.search.terms import ACT_FIELDS, Filter
from policies.errors import ExeatError
from tests.support.scribe import NOON, Scribe

ALL = Scope()
WEB = Scope("acme", frozenset({("local", "web")}))
GITHUB = [["github", "vault:kv#token", "7"]]


def paths(log, scope=ALL, **where):
    log.refresh()
    return " ".join(row["path"] for row in log.rows(scope, Filter(**where)))


@pytest.fixture
def made(log, tmp_path):
    """The folder of a generated journal, all of which the log holds too."""
    fill(home := tmp_path / "made", 600, segment_size=40_000)
    scribes = {}
    for file in segment_files(home):
        writer = file.stem.partition("-")[2]
        scribes[writer].roll() if writer in scribes else scribes.update(
            {writer: Scribe(log.archive, writer)}
        )
        scribes[writer].write(*file.read_bytes().splitlines()[1:])
    log.refresh()
    return home


def test_rows_are_those_that_the_journal_gives_with_no_index(log, made):
    expected = orjson.loads(orjson.dumps([asdict(row) for row in audit_rows(made)]))
    rows = list(log.rows(ALL))
    assert len(rows) > 250
    assert rows == expected
    assert tuple(rows[0]) == AUDIT_FIELDS


def test_each_filter(log, scribe):
    with scribe:
        scribe.request("lead", path="a", secrets=GITHUB, launched_by="ops")
        scribe.request("lead/reviewer", path="b", host="git.api.test", method="POST")
        scribe.request("lead/reviewer/T-1", path="c", task="T-1", port=8443, sandbox="two")
        scribe.now += 3600
        scribe.request("leader", path="d", code="not_allowed", host="evilapi.test")
        scribe.request("other/lead", path="e%_", host="::1", secrets=[["github2", "env:X", ""]])
    for where, expected in [
        ({}, "a b c d e%_"),
        ({"since": NOON + 60}, "d e%_"),
        ({"until": NOON + 60}, "a b c"),
        ({"agent": ("lead",)}, "a b c e%_"),
        ({"agent": ("/lead",)}, "a b c"),
        ({"agent": ("reviewer", "leader")}, "b c d"),
        ({"agent": ("lead/reviewer",), "descendants": False}, "b"),
        ({"task": ("T-1",)}, "c"),
        ({"sandbox": ("two",)}, "c"),
        ({"launched_by": ("ops",)}, "a"),
        ({"host": ("API.test.",)}, "a c"),
        ({"host": ("api.test:8443",)}, "c"),
        ({"host": ("*.api.test",)}, "b"),
        ({"host": ("[::1]:443",)}, "e%_"),
        ({"host": ("::1",)}, "e%_"),
        ({"secret": ("github",)}, "a"),
        ({"decision": ("deny",)}, "d"),
        ({"decision": ("allow",), "method": ("post",)}, "b"),
        ({"code": ("not_allowed",)}, "d"),
        ({"path": ("%_",)}, "e%_"),
        ({"task": ("' OR 1=1 --", "\0"), "path": ("?",)}, ""),
    ]:
        assert paths(log, **where) == expected, where


@pytest.mark.parametrize(
    ("where", "words"),
    [
        ({"decision": ("maybe",)}, "allow or deny"),
        ({"host": ("https://api.test/x",)}, "not a host"),
        ({"task": ("\udcff",)}, "not UTF-8"),
        ({"task": ("t",) * 101}, "at most 100"),
        ({"since": float("nan")}, "not a time"),
    ],
)
def test_a_bad_filter_is_named(log, where, words):
    with pytest.raises(ExeatError, match=words):
        paths(log, **where)


def test_every_question_keeps_to_its_scope(log, scribe):
    def traffic(agent, **who):
        return scribe.request(agent, path=agent, code="placeholder_misuse", secrets=GITHUB, **who)

    with scribe:
        own = traffic("web/child")
        others = [traffic("website"), traffic("data/web"), traffic("web", issuer="partner")]
        others.append(traffic("web", project="other"))
    for agent in ("web", "data"):
        log.archive.record("revoke", {"issuer": "local", "project": "acme", "agent": agent})
    log.archive.record("policy_push", {"by": "ops"})
    scribe.write(b"{nonsense}")
    assert paths(log, WEB) == "web/child"
    assert paths(log, WEB, agent=("data",)) == paths(log, Scope(roots=frozenset())) == ""
    assert [row["decision_id"] for row in log.page(WEB).rows + log.follow(WEB).rows] == [own, own]
    assert [total["requests"] for total in log.totals(WEB)] == [1]
    assert [bool(log.show(WEB, each)) for each in (own, *others)] == [True] + [False] * 4
    assert [finding.decision_ids for finding in log.findings(WEB)] == [[own]]
    assert [act["agent"] for act in log.acts(WEB).rows + log.follow_acts(WEB).rows] == ["web"] * 2
    for view in ("requests", "secret_uses", "acts"):
        assert log.sql(WEB, f"SELECT count(*) FROM {view}").rows == [[1]]
    assert (log.flaws(WEB), len(log.flaws(ALL))) == ([], 1)
    assert len(log.acts(Scope("acme")).rows) == 3


def test_pages_go_both_ways_and_lose_nothing_at_one_instant(log, scribe):
    with scribe:
        ids = [scribe.request(time=NOON + n // 4) for n in range(10)]
    log.refresh()
    for newest_first in (True, False):
        cursor, seen = None, []
        while cursor or not seen:
            page = log.page(ALL, limit=3, cursor=cursor, newest_first=newest_first)
            cursor, seen = page.cursor, seen + [row["decision_id"] for row in page.rows]
        assert seen == (ids[::-1] if newest_first else ids)
    with pytest.raises(ExeatError, match="not a cursor"):
        log.page(ALL, cursor="1 OR 1")


def test_a_follower_gets_each_request_once_it_has_ended(log, scribe):
    def news(cursor, **how):
        log.refresh()
        page = log.follow(ALL, cursor=cursor, **how)
        return [(row["path"], row["outcome"]) for row in page.rows], page.cursor

    scribe.request(path="before")
    log.refresh()
    start = log.end()
    long = scribe.decision(path="long")
    scribe.request(path="short")
    assert news(start, unfinished=True)[0] == [("long", "open"), ("short", "complete")]
    rows, cursor = news(start)
    assert rows == [("short", "complete")]
    scribe.roll()
    scribe.outcome(long)
    lost = scribe.decision(path="lost")
    Scribe(log.archive).request(path="shipped late", time=NOON - 9999)
    rows, cursor = news(cursor, limit=1)
    assert rows == [("long", "complete")]
    scribe.close("recovered")
    rows, cursor = news(cursor)
    assert rows == [("shipped late", "complete"), ("lost", "unknown")]
    assert news(cursor) == ([], cursor)
    log.discard()
    log.refresh()
    again = log.follow(ALL, cursor=cursor)
    assert (again.restarted, len(again.rows)) == (True, 5)
    assert log.show(ALL, lost).row["bytes_sent"] is None


def test_totals(log, scribe):
    with scribe:
        scribe.request("a", sent=1, secrets=[*GITHUB, ["model", "env:M", ""]])
        scribe.request("b", sent=20, secrets=GITHUB)
        scribe.now += 86400
        scribe.request("a", sent=300, host="big.test")
        scribe.request("b", code="not_allowed")
        scribe.decision("b", type="count", code="not_allowed", count=40)
    log.refresh()

    def totals(*by, field="bytes_sent", **how):
        rows = log.totals(ALL, by=by, **how)
        return [(*list(row.values())[: len(by)], row[field]) for row in rows]

    [whole] = log.totals(ALL)
    assert list(whole.values())[:5] == [44, 3, 41, 321, 3000]
    assert (whole["first"][:10], whole["last"][:10]) == ("2026-03-01", "2026-03-02")
    assert totals("agent") == [("a", 301), ("b", 20)]
    assert totals("agent", sort="denied", field="denied", limit=1) == [("b", 41)]
    assert totals("host", "agent")[:2] == [("big.test", "a", 300), ("api.test", "b", 20)]
    assert totals("secret") == [("github", 21), ("model", 1)]
    assert totals("secret", "agent")[0] == ("github", "b", 20)
    assert totals("decision", "code", field="requests") == [
        ("allow", None, 3),
        ("deny", "not_allowed", 41),
    ]
    assert totals("week") == [
        ("2026-02-23T00:00:00.000000Z", 21),
        ("2026-03-02T00:00:00.000000Z", 300),
    ]
    assert totals("11m")[0] == ("2026-03-01T11:53:00.000000Z", 21)
    assert log.totals(ALL, Filter(host=("none.test",)))[0]["requests"] == 0
    for by, words in [(["r.path; --"], "can't be grouped"), (["day", "5m"], "twice")]:
        with pytest.raises(ExeatError, match=words):
            log.totals(ALL, by=by)


def test_a_decision_whole_has_each_links_own_rule(log, made):
    where = Filter(agent=("reviewer",), descendants=False, secret=("github",))
    [row] = log.page(ALL, where, limit=1).rows
    whole = log.show(ALL, row["decision_id"])
    assert (whole.row, whole.in_journal, whole.sidecar) == (row, True, "edge")
    assert [(link.agent, link.place, link.rule) for link in whole.links] == [
        ("lead", "allow[0]", {"host": "api.github.com"}),
        ("lead/reviewer", "allow[0]", {"host": "api.github.com"}),
    ]
    assert whole.links[-1].id == row["chain"]
    assert log.show(ALL, "none\0\udcff") is None

    with log.index.writing(None) as db:
        db.run("UPDATE search_requests SET host = 'innocent.test'")
    assert not log.show(ALL, row["decision_id"]).in_journal


def test_acts(log, scribe):
    scribe.request()
    who = {"issuer": "local", "project": "acme", "agent": "lead", "by": "ops"}
    log.archive.record("revoke", who)
    log.archive.record("budget_grant", who | {"amounts": {"bytes": 5}})
    log.refresh()
    grant, revoke = log.acts(ALL).rows
    assert tuple(grant) == ACT_FIELDS
    assert (grant["act"], grant["by"], grant["detail"]) == (
        "budget_grant",
        "ops",
        {"amounts": {"bytes": 5}},
    )
    assert log.acts(ALL, Filter(agent=("lead",)), ["revoke"]).rows == [revoke]
    with pytest.raises(ExeatError, match="acts have no host"):
        log.acts(ALL, Filter(host=("api.test",)))
