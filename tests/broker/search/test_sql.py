import re

import pytest

from broker.scope import Scope
from policies.errors import ExeatError
from tests.support.programs import ROOT
from tests.support.scribe import NOON

ALL = Scope()
WEB = Scope("acme", frozenset({("local", "web")}))
# The query itself always runs on SQLite.
on_sqlite = pytest.mark.parametrize("replica", ["sqlite"], indirect=True)


@pytest.fixture
def filled(log, scribe):
    with scribe:
        detail = {"approval": {"id": "a1", "by": "approver@example.com"}}
        scribe.request("web", secrets=[["github", "vault:kv#token", "7"]], detail=detail)
        scribe.now += 100
        scribe.request("data", code="not_allowed", path="/confidential")
    log.refresh()
    return log


def test_the_views_hold_the_rows_and_are_as_documented(filled):
    answer = filled.sql(ALL, "SELECT * FROM requests ORDER BY time")
    for values, row in zip(answer.rows, filled.rows(ALL), strict=True):
        for name, value in zip(answer.columns, values, strict=True):
            assert name in ("epoch", "secrets", "query", "detail") or value == row[name], name
    uses = "SELECT secret, source, version, agent FROM secret_uses"
    assert filled.sql(ALL, uses).rows == [["github", "vault:kv#token", "7", "web"]]
    names = "WITH n AS (SELECT value FROM requests, json_each(secrets)) SELECT count(*) FROM n;"
    assert filled.sql(ALL, names).rows == [[1]]
    assert filled.sql(ALL, "SELECT agent FROM requests", since=NOON + 50).rows == [["data"]]
    assert filled.sql(ALL, "SELECT x'00ff', 1e999").rows == [["00ff", "inf"]]

    manual = (ROOT / "docs/audit.md").read_text()
    for view in ("requests", "secret_uses", "acts"):
        [line] = re.findall(rf"(?m)^\| `{view}` \|.*\|(.*)\|$", manual)
        assert re.findall(r"`(\w+)`", line) == filled.sql(ALL, f"SELECT * FROM {view}").columns


@on_sqlite
def test_nothing_but_reading(filled, tmp_path):
    made = tmp_path / "made.db"
    for query in [
        "DELETE FROM search_requests",
        "CREATE TEMP TABLE t (x)",
        "DROP VIEW requests",
        "PRAGMA query_only = OFF",
        "SELECT 1; SELECT 2",
        f"ATTACH '{made}' AS other",
        f"VACUUM INTO '{made}'",
        f"SELECT load_extension('{made}')",
        "SELECT name FROM pragma_table_list",
        "SELECT * FROM migrations",
        "-- nothing",
        "SELECT '\0\udcff'",
    ]:
        with pytest.raises(ExeatError, match="only one SELECT"):
            filled.sql(ALL, query)
    assert not made.exists()
    assert len(list(filled.rows(ALL))) == 2


def test_another_teams_rows_are_not_there_to_be_found(filled):
    everything = "SELECT path FROM search_requests UNION SELECT agent FROM search_contexts"
    assert filled.sql(WEB, everything).rows == [["/"], ["web"]]
    assert len(filled.sql(ALL, everything).rows) == 4
    assert filled.sql(Scope("other"), "SELECT count(*) FROM requests").rows == [[0]]


@on_sqlite
def test_limits(filled, monkeypatch):
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) SELECT {} FROM n"
    with pytest.raises(ExeatError, match=r"stopped after 0\.3 s"):
        filled.sql(ALL, endless.format("count(*)"), seconds=0.3)
    with pytest.raises(ExeatError, match="too big"):
        filled.sql(ALL, "SELECT zeroblob(100000000)")
    with pytest.raises(ExeatError, match="add a LIMIT"):
        filled.sql(ALL, endless.format("zeroblob(4000000)"))
    monkeypatch.setattr("broker.search.sql.MAX_ROWS", 10)
    with pytest.raises(ExeatError, match="over 10 rows"):
        filled.sql(ALL, endless.format("x"))
    with pytest.raises(ExeatError, match="characters"):
        filled.sql(ALL, "SELECT 1" + " " * 70_000)

    monkeypatch.setattr("broker.search.sql.MAX_COPIED", 1)
    assert filled.sql(WEB, "SELECT count(*) FROM requests").rows == [[1]]
    with pytest.raises(ExeatError, match="at most 1 requests"):
        filled.sql(Scope(roots=frozenset({("local", "")})), "SELECT 1")
