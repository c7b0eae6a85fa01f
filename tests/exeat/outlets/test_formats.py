"""What is sent, held against OCSF's schema and OpenTelemetry's messages."""

import gzip
import json
import re
import time
from functools import cache

import pytest
from jsonschema import Draft202012Validator
from ocsf_json_schema import OcsfJsonSchemaEmbedded, get_ocsf_schema

from broker.search.findings import KINDS
from exeat.outlets.ocsf import VERSION
from tests.support.collector import attributes, log_records
from tests.support.programs import ROOT

EVERYTHING = ["requests", "acts", "findings"]
ODD_PATH = '/\x1b[2J"\n\0\u202e'


@cache
def schema():
    return get_ocsf_schema(version=VERSION)


@cache
def validator(name, profiles):
    generator = OcsfJsonSchemaEmbedded(schema())
    return Draft202012Validator(generator.get_class_schema(name, list(profiles)))


def check(event):
    """Against the JSON Schema, and each caption against its number's."""
    kind = next(it for it in schema()["classes"].values() if it["uid"] == event["class_uid"])
    validator(kind["name"], tuple(event["metadata"]["profiles"])).validate(event)
    for name, value in event.items():
        about = kind["attributes"][name]
        assert "@deprecated" not in about
        if "enum" in about and value != 99:
            assert event[about["sibling"]] == about["enum"][str(value)]["caption"]


@pytest.fixture
def varied(machine):
    """Every outcome, class and kind of finding."""
    scribe = machine.scribe
    scribe.now = time.time() // 86_400 * 86_400 - 3600
    with scribe:
        who = {"launched_by": "ops", "chain": "c1", "policy_revision": "r7"}
        scribe.request(path="/first", secrets=[["github", "env:GH", "3"]], query=["q"], **who)
        for method in ("CONNECT", "DELETE", "HEAD", "OPTIONS", "POST", "PUT", "TRACE", "PATCH"):
            scribe.request(method=method)
        scribe.request(method="PROPFIND", path=ODD_PATH, detail={"deep": [[{"a": None}]]})
        scribe.request(protocol="tcp", method="", path="", port=5432)
        scribe.request(protocol="tls", method="", path="", code="chain_revoked")
        scribe.request(method="", host="", path="", port=0, code="bad_request")
        scribe.outcome(scribe.decision(), code="budget_spent", address="fe80::1%eth0")
        scribe.outcome(scribe.decision(), scrubbed=True, address="not an address")
        scribe.request(code="placeholder_misuse")
        scribe.request(code="foreign_credential")
        scribe.request(host="new.test", sandbox="second", sent=5_000_000)
        count = {"id": f"{scribe.writer}-n", "context": 1, "code": "rate_limited", "count": 40}
        scribe.write({"type": "count", "time": scribe.now} | count)
        scribe.decision(path="/lost")
    scribe.close("recovered")
    about = {"issuer": "local", "project": "acme", "agent": "lead"}
    machine.stores.archive.record("revoke", about | {"by": "ops"})
    machine.stores.archive.record("config", {"sha256": "00"})
    return machine


def listed(machine, words, *options):
    code, output = machine.exeat(words, "--format", "ocsf", *options)
    assert code == 0 and output.isascii() and "\x1b" not in output
    return [json.loads(line) for line in output.splitlines()]


def test_requests_are_valid_ocsf(varied):
    events = listed(varied, "audit")
    for event in events:
        check(event)
    assert len(events) == 20
    assert {event["class_uid"] for event in events} == {4001, 4002}
    first = events[0]
    assert first["http_request"] == {
        "http_method": "GET",
        "url": {"scheme": "https", "hostname": "api.test", "port": 443, "path": "/first"},
    }
    assert first["traffic"] == {"bytes_out": 100, "bytes_in": 1000}
    assert (first["actor"]["app_name"], first["actor"]["user"]) == ("lead", {"name": "ops"})
    assert (first["action"], first["policy"]["version"]) == ("Allowed", "r7")
    assert first["unmapped"]["secrets"] == ["github"]
    assert first["time"] == pytest.approx(varied.scribe.now * 1000, abs=1000)
    (refused,) = listed(varied, "audit", "--code", "chain_revoked")
    assert (refused["type_uid"], refused["disposition"]) == (400105, "Blocked")


def test_acts_and_findings_are_valid_ocsf(varied):
    acts, findings = listed(varied, "audit", "--acts"), listed(varied, "audit findings")
    for event in acts + findings:
        check(event)
    assert [act["api"]["operation"] for act in acts] == ["revoke", "config"]
    assert {finding["finding_info"]["title"] for finding in findings} == set(KINDS)
    ids = {event["metadata"]["correlation_uid"] for event in listed(varied, "audit")}
    assert all(each["finding_info"]["related_events"][0]["uid"] in ids for each in findings)


@pytest.mark.parametrize("change", [{"metadata": {"profiles": []}}, {"x": 1}, {"action_id": 7}])
def test_the_check_has_teeth(varied, change):
    with pytest.raises(Exception, match=r"required|not allowed|not one of"):
        check(listed(varied, "audit")[0] | change)


def test_totals_have_no_ocsf(machine):
    code, output = machine.exeat("audit", "--group-by", "host", "--format", "ocsf")
    assert code == 2 and "no class for totals" in output


def test_otlp_is_read_by_the_official_messages(varied):
    varied.configure(send=EVERYTHING)
    assert varied.forward() == (0, "siem: sent 28 records\n")
    request = varied.collector.requests[0]
    assert (request.method, request.target) == ("POST", "/v1/logs")
    body = gzip.decompress(request.body)
    first = log_records(body)[0]
    assert (first.event_name, first.severity_number) == ("exeat.request", 9)
    assert first.body.string_value == "lead: allow GET api.test:443/first (200)"
    assert first.time_unix_nano / 1e9 == pytest.approx(varied.scribe.now, abs=1)
    assert attributes(first).items() >= {
        ("server.address", "api.test"),
        ("http.response.status_code", 200),
        ("exeat.bytes_sent", 100),
        ("exeat.scrubbed", False),
    }
    # The parser takes these forms too, but OTLP forbids them.
    assert b"time_unix_nano" not in body and b"SEVERITY_NUMBER" not in body
    assert ODD_PATH in varied.collector.paths
    assert len({record["log.record.uid"] for record in varied.collector.taken}) == 28


def test_lines_of_ocsf_or_rows_have_the_same_ids(varied):
    varied.configure("one", format="ocsf", send=EVERYTHING, gzip=False)
    assert varied.forward()[0] == 0
    events, varied.collector.taken = varied.collector.taken, []
    for event in events:
        check(event)
    varied.configure("two", format="jsonl", send=EVERYTHING)
    assert varied.forward()[0] == 0
    rows = varied.collector.taken
    assert [row["event_id"] for row in rows] == [event["metadata"]["uid"] for event in events]
    assert {row["event"] for row in rows} == {"request", "act", "finding"}


@pytest.mark.parametrize("form", ["otlp", "ocsf", "jsonl"])
def test_no_record_that_the_index_takes_stops_the_encoder(machine, form):
    deep = {}
    for _ in range(60):
        deep = {"a": deep}
    machine.scribe.now = 2**37 - 10
    machine.requests("/far", detail=deep)
    machine.configure(format=form)
    assert machine.forward() == (0, "siem: sent 1 record\n")


def test_the_commands_in_the_docs(varied):
    (block,) = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/collectors.md").read_text(), re.S)
    for line in block.splitlines():
        code, output = varied.exeat(line.removeprefix("exeat "))
        assert code == 0 and output, line
