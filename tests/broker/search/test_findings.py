"""The thresholds. `tests/exeat/auditing` raises each kind with a real sidecar."""

from broker.scope import Scope
from broker.search.findings import BURST, MAX_IDS, USUAL_NEEDS, past_of


def found(log, *span):
    log.refresh()
    findings = reversed(log.findings(Scope(), *span))
    return [(each.kind, each.agent, each.count, each.decision_ids[0]) for each in findings]


def test_repeats_are_one_finding(log, scribe):
    with scribe:
        for _ in range(MAX_IDS + 5):
            scribe.outcome(last := scribe.decision(), scrubbed=True)
        scribe.outcome(scribe.decision(), code="secret_echoed")
        scribe.request(detail={"foreign": True})  # a rule allows other credentials here
    log.refresh()
    [echo] = log.findings(Scope())
    assert (echo.kind, echo.count, len(echo.decision_ids)) == ("secret_echoed", 26, MAX_IDS)
    assert last not in echo.decision_ids


def test_a_burst_is_one_agents_refusals_within_a_minute(log, scribe):
    def refuse(agent, times, pause=0.0, code="not_allowed"):
        ids = []
        for _ in range(times):
            scribe.now += pause
            ids.append(scribe.request(agent, code=code))
        return ids[0]

    with scribe:
        refuse("nearly", BURST - 1)
        refuse("neighbour", BURST - 1)
        refuse("polite", 2 * BURST, code="proxy_auth_required")
        refuse("slow", 3 * BURST, pause=3.2)
        first = refuse("noisy", BURST)
        refuse("noisy", 5, pause=50)
        scribe.now += 61
        refuse("noisy", 1)
        flood = scribe.decision("flood", type="count", code="not_allowed", count=5000)
    assert found(log) == [
        ("refusal_burst", "noisy", BURST + 5, first),
        ("refusal_burst", "flood", 5000, flood),
    ]


def test_a_host_is_new_once_the_trees_first_hour_or_sandbox_is_over(log, scribe):
    with scribe:
        scribe.request(host="a.test")
        scribe.request(host="b.test")
        scribe.request(host="refused.test", code="not_allowed", sandbox="second")
        scribe.request(host="exeat.internal", sandbox="second")
        scribe.request("lead/fresh", host="a.test", sandbox="second")
        early = scribe.request("lead/fresh", host="c.test", sandbox="second")
        scribe.now += 3601
        late = scribe.request(host="d.test")
        scribe.request(host="d.test")
        scribe.request("other", host="e.test")
    assert found(log) == [("new_host", "lead/fresh", 1, early), ("new_host", "lead", 1, late)]
    assert found(log, scribe.now - 60) == [("new_host", "lead", 1, late)]

    past = log.read(lambda db: past_of(db, Scope(), scribe.now - 60))
    with log.index.writing(None) as db:  # so that it can't be read again
        db.run(f"DELETE FROM search_requests WHERE time < {past.until * 1e6}")
    for _ in range(2):
        assert found(log, past.until, None, past) == [("new_host", "lead", 1, late)]


def test_an_upload_is_set_against_what_came_before_it(log, scribe):
    with scribe:
        scribe.request("young", sent=100)
        scribe.request("young", sent=50_000_000)
        for _ in range(USUAL_NEEDS):
            scribe.request("lead", sent=2_000_000)
            scribe.request("lead/reviewer/T-1", task="T-1", sent=500)
        scribe.request("lead", sent=19_000_000)
        scribe.request("lead/reviewer", sent=50_000)  # far above its usual, but small
        scribe.now += 86400
        odd = scribe.request("lead/reviewer/T-2", task="T-2", sent=1_000_000)
        for _ in range(50):  # which must not make the first look usual
            scribe.request("lead/reviewer", sent=1_000_000)
        fresh = scribe.request("lead/fresh", sent=200_000_000)
    expected = [
        ("large_upload", "lead/reviewer/T-2", 1, odd),
        ("large_upload", "lead/fresh", 1, fresh),
    ]
    assert found(log) == found(log, scribe.now - 60) == expected


def test_one_tree_cannot_crowd_out_anothers_findings(log, scribe, monkeypatch):
    monkeypatch.setattr("broker.search.findings.MAX_OF_A_KIND", 4)
    with scribe:
        for agent in ("quiet", "noisy"):
            scribe.request(agent)
        for agent in ("quiet", *(f"noisy/{number}" for number in range(15))):
            scribe.request(agent, code="placeholder_misuse")
            scribe.request(agent, host=f"{agent.replace('/', '.')}.test", sandbox="second")
    for kind in ("placeholder_misuse", "new_host"):
        agents = [agent for its, agent, _, _ in found(log) if its == kind]
        assert agents == ["quiet", "noisy/12", "noisy/13", "noisy/14"]
