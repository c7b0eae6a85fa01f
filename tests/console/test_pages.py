"""What a local console's pages say, set against the log itself."""

import re
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bench.journals import fill
from broker.audit import audit_rows, segment_files
from broker.scope import Scope
from broker.search.terms import Filter
from broker.segments import Segments
from exeat.cli import main
from exeat.console import ranks, verifying
from exeat.console.charts import MAX_BARS, series
from exeat.console.entrance import Entrance
from exeat.console.rendering import PLACES
from exeat.console.wording import brief, remaining, seconds_of, stamp, visible
from exeat.service import lanes
from exeat.service.routes import console as routes
from exeat.service.routes import console_log
from exeat.service.routes.audit import log_of
from tests.console.visitors import Visitor
from tests.support.fleet import InProcess
from tests.support.programs import wait_until


def visitor_of(console):
    visitor = Visitor(console)
    visitor.get(console.service.part(Entrance).link().removeprefix(console.url))
    return visitor


@pytest.fixture(scope="module")
def console(tmp_path_factory):
    own_keys = {"service": {"keys": None}}
    with InProcess(tmp_path_factory.mktemp("console"), own_keys, face="console") as console:
        fill(console.project.home, 1500)
        console.rows, console.visitor = list(audit_rows(console.project.home)), visitor_of(console)
        yield console


@pytest.mark.parametrize("seconds", [None, 0.5, 40, 3600, 86400 * 7, 86400 * 9000])
def test_a_chart_holds_each_request_of_its_span_once(console, seconds):
    until = seconds_of(console.rows[400].time) + 0.0005
    where = Filter(since=until - seconds, until=until) if seconds else Filter()
    log = log_of(console.service)
    chart, [whole] = series(log, Scope(), where), log.totals(Scope(), where)
    assert 1 < len(chart.buckets) <= MAX_BARS + 1
    for measure in ("allowed", "denied", "bytes_sent", "bytes_received"):
        assert chart.total(measure) == whole[measure]
        assert chart.top([measure]) >= max(each.totals[measure] for each in chart.buckets)


@pytest.mark.parametrize("moment", [1e300, -1e300, float("inf"), float("nan")])
def test_a_time_that_a_host_made_up_breaks_no_page(moment):
    assert all(words(moment) for words in (stamp, brief, remaining))


def test_slow_overviews_keep_no_approver_waiting(console, monkeypatch):
    drawing, over, many = [], threading.Event(), lanes.THREADS["people"]

    def slowly(*about):
        drawing.append(about)
        over.wait(60)

    monkeypatch.setattr(routes, "series", slowly)
    with ThreadPoolExecutor(many + 1) as crowd:
        try:
            overviews = crowd.map(console.visitor.get, ["/"] * many)
            wait_until(lambda: len(drawing) >= routes.OVERVIEWS_AT_ONCE, "the overviews")
            for _ in range(5):  # by the last, all have arrived
                assert crowd.submit(console.visitor.get, "/approvals").result(20).status == 200
        finally:
            over.set()
        assert {reply.status for reply in overviews} == {200}


def test_a_check_that_crashes_says_so(console, monkeypatch):
    monkeypatch.setattr(verifying, "verify_archive", lambda *_, **__: 1 / 0)
    console.visitor.post("/integrity")
    wait_until(lambda: "could not finish" in console.visitor.get("/integrity").text, "the end")


def test_a_bar_leads_to_its_own_requests(console):
    page = console.visitor.get("/?since=all").text
    link, *counts = re.search(r'href="(.*?)">\s*<title>.*? (\d+) allowed · (\d+)', page).groups()
    listed = console.visitor.get(link.replace("&amp;", "&")).text
    assert listed.count('href="/log/') == sum(map(int, counts)) > 0


@pytest.mark.parametrize("groups", [ranks.MAX_GROUPS, 3])
def test_the_overview_names_who_sent_the_most_and_where(console, monkeypatch, groups):
    monkeypatch.setattr(ranks, "MAX_GROUPS", groups)
    sent = Counter()
    for row in console.rows:
        sent[row.agent] += row.bytes_sent or 0
    top = console.visitor.get("/?since=all").text.partition("Top agents")[2]
    assert re.findall("<bdi>(.*?)<", top)[:2] == [sent.most_common(1)[0][0], "api.model.example"]


def test_a_secrets_page_has_each_of_its_users_and_no_other_secret(console):
    used = [row for row in console.rows if "github" in row.secrets and row.decision == "allow"]
    page = console.visitor.get("/secrets?secret=github&since=all").text
    shown = re.findall(r"<td><bdi>(.*?)</bdi></td>\s*<td><bdi>(.*?)<", page)
    assert sorted(shown) == sorted({(row.agent, row.launched_by) for row in used})
    assert f"{len(used)} requests to 1 host" in page
    assert "model" not in page


def test_paging_and_the_download_miss_nothing(console, monkeypatch):
    ids, link = [], "/log?host=api.github.com"
    while link:
        page = console.visitor.get(link).text
        ids += re.findall(r'href="/log/(.*?)"', page)
        link = "".join(re.findall(r'rel="next" href="(.*?)"', page)).replace("&amp;", "&")
    wanted = [row.decision_id for row in console.rows if row.host == "api.github.com"]
    assert ids[::-1] == wanted
    monkeypatch.setattr(console_log, "MAX_PAGE", 50)
    lines = console.visitor.get("/log.csv?host=api.github.com").text.splitlines()
    assert [line.split(",")[1] for line in lines] == ["decision_id", *wanted]


def test_every_page_of_a_new_console_opens_and_an_edit_to_the_log_is_named(tmp_path):
    with InProcess(tmp_path, face="console") as console:
        visitor = visitor_of(console)
        for place in PLACES:
            assert visitor.get(place.path).status == 200
        assert "exeat run --allow" in visitor.get("/").text

        def verdict():
            visitor.post("/integrity")
            done = re.compile(r"The log (was|is not) whole.*", re.S)
            return wait_until(lambda: done.search(visitor.get("/integrity").text), "the check")[0]

        fill(console.project.home, 50)
        assert verdict().startswith("The log was whole")
        segment = segment_files(console.project.home)[-1]
        segment.write_bytes(segment.read_bytes().replace(b'"GET"', b'"PUT"', 1))
        assert re.match(f"The log is not whole.*edited.*{segment.name}", verdict(), re.S)


def test_a_record_that_cannot_be_read_is_not_passed_over_in_silence(tmp_path):
    with InProcess(tmp_path, face="console") as console:
        with closing(Segments(console.project.home, "f" * 16, time.time)) as segments:
            segments.start().append([b'{"type":"decision"}'])
        visitor = visitor_of(console)
        for path in ("/", "/log", "/secrets"):
            assert "1 record could not be read" in visitor.get(path).text


def test_the_commands_on_the_integrity_page_take_its_downloads(console, tmp_path, monkeypatch):
    page = console.visitor.get("/integrity").text
    for link, name in re.findall(r'href="([^"]*)" download="(.*?)"', page):
        (tmp_path / name).write_bytes(console.visitor.get(link).body)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EXEAT_HOME", str(console.project.home))
    commands = re.findall("<pre>exeat (.*?)</pre>", page)
    assert [main(command.split()) for command in commands] == [0, 0]


@pytest.mark.parametrize(
    "char", "\0\n\x1b\x85\u202e\u2066\u200b\u3164\ufe0f\U000e0041\ud800", ids=ascii
)
def test_an_invisible_character_is_shown_as_its_escape(char):
    assert visible(f"é{char}字") == f"é{ascii(char)[1:-1]}字"
