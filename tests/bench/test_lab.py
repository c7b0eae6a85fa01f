"""A run that did not do the work must fail, and not give a figure."""

import copy
import os
import sys
from collections import Counter
from dataclasses import replace

import pytest

from bench import curl, routes
from bench.certificates import Authority
from bench.chain import Setup, configuration
from bench.curl import Load
from bench.errors import BenchError
from bench.processes import Process
from bench.subject import Journal


def test_a_placeholder_that_reaches_the_origin_fails_the_run(lab):
    assert len(lab.fetch(lab.direct, lab.requests(500)).latencies) == 5
    with pytest.raises(BenchError, match="the real token did not arrive"):
        lab.fetch(replace(lab.direct, token="ghp_placeholder"), lab.requests(500))


@pytest.mark.parametrize(
    ("path", "claims", "complaint"),
    [
        ("releases/absent", {}, "'404 "),
        ("issues/1", {"size": 2048}, "'200 1024 "),
        ("issues/1", {"count": 2}, "1 replies to 2 requests"),
    ],
)
def test_a_wrong_reply_fails_the_run(lab, path, claims, complaint):
    with pytest.raises(BenchError, match=complaint):
        lab.fetch(lab.direct, Load(lab.origin.url(path), **claims))


def test_falling_back_from_http2_fails_the_run(lab):
    with pytest.raises(BenchError, match=r"'200 1024 1\.1 0'"):
        lab.fetch(lab.direct, Load(lab.origin.url("issues/1", tunnel=True), http2=True))


@pytest.mark.slow
def test_the_audit_log_must_match_the_run(lab):
    exeat = lab.new_exeat(compiled=False)
    lab.fetch(exeat, lab.download(10**7))
    curl.fetch(exeat, lab.requests(100))  # behind the lab's back
    with pytest.raises(BenchError, match="the audit log has"):
        lab.fetch(exeat, lab.requests(100))


def test_a_missing_record_fails_the_run(tmp_path):
    (tmp_path / "1-a.jsonl").write_text('{"type":"decision","code":null}\n{"type":"decis')
    with pytest.raises(BenchError, match=r"has \{'allowed': 1\}"):
        Journal(tmp_path).expect(Counter(allowed=2), seconds=0)


@pytest.mark.slow
@pytest.mark.parametrize("start", [routes.squid, routes.mitmdump])
def test_the_others_verify_the_upstream_too(lab, start, tmp_path):
    distrusted = copy.copy(lab.origin)
    distrusted.ca_file = tmp_path / "other.pem"
    distrusted.ca_file.write_bytes(Authority("other").certificate)
    route = start(lab.folder(), distrusted)
    try:
        with pytest.raises(BenchError, match=r"'50[23] "):
            lab.fetch(route, lab.requests(100))
    finally:
        route.server.stop()


@pytest.mark.parametrize("rules", [10, 100])
def test_the_chain_has_three_links_of_the_stated_size(lab, rules):
    agents = configuration(lab.origin, Setup(rules=rules))["agents"].values()
    assert [len(agent["allow"] + agent["deny"]) for agent in agents] == [rules] * 3


def test_no_different_url_is_ever_asked_for_twice(lab):
    first, second = (lab.requests(500, distinct=True).url.split("[")[1] for _ in range(2))
    assert int(first.strip("]").split("-")[1]) < int(second.split("-")[0])


def test_trials_take_turns(lab):
    order = []
    lab.interleave([lambda name=name: order.append(name) for name in "abc"])
    assert "".join(order) == "abcbcacab"


def test_cpu_and_memory_count_a_servers_children(tmp_path):
    child = (
        "import os, sys, time\n"
        "held = b'x' * 10**8\n"
        "while time.process_time() < 0.2: pass\n"
        "open('ready', 'w').close()\n"
        "sys.stdin.read()"
    )
    parent = (
        "import signal, subprocess, sys\n"
        f"child = subprocess.Popen([sys.executable, '-c', {child!r}], stdin=subprocess.PIPE)\n"
        "signal.pause()"
    )
    process = Process([sys.executable, "-c", parent], tmp_path, (tmp_path / "ready").exists)
    try:
        assert process.cpu_seconds() >= 0.2 - 2 / os.sysconf("SC_CLK_TCK")
        assert process.peak_bytes() > 10**8
    finally:
        process.stop()
