import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from policies.errors import Code, Refusal
from policies.paths import MAX_PATH, fold, readings
from tests.fuzz import paths as fuzz
from tests.policies.asking import ask, judge_of
from tests.policies.servers import SERVERS

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=600)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/", ["/"]),
        ("/v1.0/$batch", ["/v1.0/$batch"]),
        ("/.well-known/a..b/", ["/.well-known/a..b/"]),
        ("/%61%7e", ["/a~"]),
        ("/é", ["/%C3%A9"]),
        ("/@scope%2fname", ["/@scope%2Fname", "/@scope/name"]),
        ("/a/%2e%2E/b", ["/a/../b", "/b"]),
        ("/a//b", ["/a//b", "/a/b"]),
        ("/a\\b", ["/a\\b", "/a/b"]),
        ("/a.%20/b", ["/a.%20/b", "/a/b"]),
        ("/a;x/b", ["/a;x/b", "/a/b", "/a"]),
        ("/%2561", ["/%2561", "/a"]),
    ],
)
def test_the_readings_of_a_path(path, expected):
    assert list(readings(path)) == expected


@pytest.mark.parametrize(
    "path", ["/a%00", "/a%2500", "/a b", "/a\tb", "/%c0%ae", "/%E0%80%AF", "/%u002e", "/a#b", "/a?"]
)
def test_a_path_that_a_server_may_cut_or_misread_is_refused(path):
    with pytest.raises(Refusal) as caught:
        readings(path)
    assert caught.value.code is Code.AMBIGUOUS_PATH


def test_the_work_for_one_path_is_bounded():
    assert readings("/" + "a" * (MAX_PATH - 1))
    for path, why in [
        ("/" + "a" * MAX_PATH, "at most"),
        ("a", "starts with /"),
        ("/a%2Fb%5Cc//d/../e;f/g./%2561", "more than 48 ways"),
    ]:
        with pytest.raises(Refusal, match=why):
            readings(path)


def test_folding_forgets_case_escapes_width_and_a_final_slash():
    same = ("/Secret/", "/%53ECRET", "/%C5%BFecret", "/\uff53ecret")
    assert set(map(fold, same)) == {"/secret"}
    assert fold("/") == "/"


SLASHES = ["/"] * 8 + ["//", "\\", "%2f", "%5C", "%252F"]
NAMES = ["open", "secret"] * 4 + ["SECRET", "%73ecret", "%2573ecret", "..", "%2e%2e", ".", "x"]
ENDINGS = [""] * 12 + [";", ";a=b", "%3b", ".", "%20", "%3F", "%23"]
SEGMENTS = st.tuples(*map(st.sampled_from, (SLASHES, NAMES, ENDINGS))).map("".join)
PATHS = st.lists(SEGMENTS, min_size=1, max_size=4).map(lambda parts: "/" + "".join(parts)[1:])

DENYING = judge_of({"allow": "a.test", "deny": {"host": "a.test", "paths": "/secret/**"}})
ALLOWING = judge_of({"allow": {"host": "a.test", "paths": "/open/**"}})


def passes(judge, path):
    try:
        return ask(judge, "GET", f"https://a.test{path}").allow
    except Refusal as refusal:
        assert refusal.code is Code.AMBIGUOUS_PATH
        return False


def folders_reached(path):
    return {server.__name__: server(path).split("/")[1] for server in SERVERS}


def test_the_model_servers_do_differ():
    assert folders_reached("/open/..;/secret")["tomcat"] == "secret"
    assert folders_reached("/open/..;/secret")["nginx"] == "open"
    assert folders_reached("/open%2F..%2Fsecret")["nginx"] == "secret"
    assert folders_reached("/open\\..\\SECRET.")["iis"] == "secret"
    assert passes(DENYING, "/open//x;a") and passes(ALLOWING, "/open//x;a")


@seeded
@given(PATHS)
def test_rules_hold_however_the_server_reads_the_path(path):
    reached = set(folders_reached(path).values())
    if "secret" in reached:
        assert not passes(DENYING, path)
    if reached != {"open"}:
        assert not passes(ALLOWING, path)


@seeded
@given(PATHS | st.text("/.%25eEfFcC;\\aé \0").map("/".__add__) | st.text())
def test_any_text_is_refused_or_has_a_closed_set_of_readings(path):
    fuzz.check(path.encode())
