import gzip
import io
import re
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import closing

import orjson
import pytest
import zstandard
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from broker.keyfiles import public_text
from broker.proof.archive import open_archive
from broker.proof.bundles import write_bundle
from broker.proof.checkpoints import write_checkpoint
from broker.proof.envelope import Sealer
from broker.proof.keyring import PublicKeys
from broker.proof.report import unwatched
from broker.proof.retention import tidy
from broker.records import Position, seal
from broker.scope import Scope
from broker.verify import verify_archive
from exeat.proving import LocalLog, check_bundle
from exeat.service.keys import rotate
from policies.errors import ExeatError
from tests.support.archives import Pen, kinds
from tests.support.brokers import ROOT

on_files = pytest.mark.parametrize("postgres", ["files"], indirect=True)


@pytest.fixture
def pen(archive, clock, home):
    """A pruned segment, a compressed one under an old key, the broker's, and an open one."""
    Pen(archive).requests("/old").ship("closed")
    clock.now += 100
    Pen(archive).requests("/a", "/b").ship("closed")
    tidy(archive, keep=50, compress_after=0, by="ops")
    rotate(home / "keys", "journal")
    pen = Pen(archive).requests("/c")
    pen.ship()
    return pen


def exported(archive, scope=None):
    return gzip.decompress(b"".join(write_bundle(archive, scope)))


def opened(data):
    return data and io.BufferedReader(io.BytesIO(data))


def checked(archive, bundle, checkpoint=None, key=None):
    keys = PublicKeys([key or archive.keys.public()[0]])
    return check_bundle(io.BytesIO(bundle), 0, keys, opened(checkpoint), unwatched)[0]


def held(archive, checkpoint):
    """The log and its bundle must be judged alike."""
    problems = LocalLog(archive, "", None, None).verify(opened(checkpoint), unwatched).problems
    assert checked(archive, exported(archive), checkpoint).problems == problems
    return kinds(problems)


def independently(archive, bundle, folder):
    """By the program in the docs, which imports nothing of exeat's."""
    [program] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/proof.md").read_text(), re.S)
    assert not re.search(r"(import|from) (exeat|broker)", program)
    (folder / "bundle.gz").write_bytes(gzip.compress(bundle))
    command = [sys.executable, "-c", program, "bundle.gz", public_text(archive.keys.public()[0])]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)


def resealed(archive, bundle):
    """As somebody with the key could."""
    sealer = Sealer(archive, "bundle")
    return sealer.add(b"".join(bundle.splitlines(keepends=True)[:-1])) + sealer.seal({})


def without(bundle, first, last):
    lines = bundle.splitlines(keepends=True)
    return b"".join(lines[:first] + lines[last:])


def test_a_bundle_verifies_with_only_the_present_public_key(archive, pen, tmp_path):
    for bundle in (b"".join(write_bundle(archive)), exported(archive)):
        assert checked(archive, bundle) == verify_archive(archive)
    report = checked(archive, bundle)
    assert (report.problems, report.records, report.pruned) == ([], 12, 1)
    assert independently(archive, bundle, tmp_path).stdout == "whole: 12 records\n"
    stranger = Ed25519PrivateKey.generate().public_key()
    assert kinds(checked(archive, bundle, key=stranger).problems) == [("bad_bundle", None)]


@on_files
def test_a_retired_key_cannot_borrow_the_present_ones_opening(archive, home, tmp_path):
    Pen(archive).requests("/a").ship("closed")
    stolen = tmp_path / "stolen"
    shutil.copytree(home / "keys", stolen / "keys")
    rotate(home / "keys", "journal")
    opening = exported(archive).splitlines(keepends=True)[0]
    with closing(open_archive(stolen)) as forged:
        Pen(forged).requests("/invented").ship("closed")
        bundle = resealed(forged, opening + without(exported(forged), 0, 1))
    assert kinds(checked(archive, bundle).problems) == [("bad_bundle", None)]
    assert independently(archive, bundle, tmp_path).returncode == 1


@on_files
def test_an_export_outlasts_a_rotation(archive, pen, home):
    pieces = write_bundle(archive, progress=lambda *_: rotate(home / "keys", "journal"))
    key = archive.keys.public()[0]
    assert checked(archive, b"".join(pieces), key=key).ok


@on_files
def test_a_compressed_twin_must_hold_the_same_records(archive, pen, home):
    [packed] = home.glob("journal/00000002-*.zst")
    records = b"".join(archive.lines(archive.segment(2)))
    packed.with_suffix("").write_bytes(records)  # as a crash while compressing leaves it
    assert verify_archive(archive).ok
    packed.write_bytes(zstandard.compress(records.replace(b'"/b"', b'"/x"')))
    [problem] = verify_archive(archive).problems
    assert (problem.kind, problem.segment) == ("unregistered", packed.name)


def test_no_records_can_be_planted_under_a_pruned_head(archive, pen, meddler):
    meddler.change(1, lambda _: pen.data)
    assert kinds(verify_archive(archive).problems) == [("unregistered", None)]


def with_a_record_added(archive, bundle):
    *lines, last, end = bundle.splitlines(keepends=True)
    after = Position(hash=orjson.loads(last)["hash"].encode())
    return resealed(archive, b"".join([*lines, last, seal([b'{"type":"x"}'], after)[0], end]))


CHANGES = {
    "edited": (lambda _, b: b.replace(b'"/b"', b'"/x"'), "edited"),
    "edited and resealed": (lambda a, b: resealed(a, b.replace(b'"/b"', b'"/x"')), "edited"),
    "a segment left out": (lambda a, b: resealed(a, without(b, 2, 9)), "missing"),
    "the last left out": (lambda a, b: resealed(a, without(b, -6, -1)), "missing"),
    "a record left out": (lambda a, b: resealed(a, without(b, 8, 9)), "cut"),
    "a record added": (with_a_record_added, "bad_bundle"),
    "a remark changed": (
        lambda _, b: b.replace(b'"running":true', b'"running":false'),
        "bad_bundle",
    ),
    "no seal": (lambda _, b: without(b, -1, 10**6), "bad_bundle"),
    "more after the seal": (lambda _, b: b + b'{"type":"x"}\n', "bad_bundle"),
    "a number as text": (
        lambda _, b: b.replace(b'"number":1,"r', b'"number":"1","r'),
        "bad_bundle",
    ),
}


@on_files
@pytest.mark.parametrize("case", CHANGES)
def test_both_checkers_see_a_changed_bundle(archive, pen, tmp_path, case):
    change, kind = CHANGES[case]
    bundle = change(archive, exported(archive))
    assert checked(archive, bundle).problems[0].kind == kind
    done = independently(archive, bundle, tmp_path)
    assert (done.returncode, done.stdout) == (1, "")


def test_a_bundle_of_a_broken_log_names_the_first_bad_record(archive, pen, meddler):
    meddler.change(2, lambda data: data.replace(b'"/b"', b'"/x"'))
    assert kinds(checked(archive, exported(archive)).problems) == [("edited", 5)]


@on_files
def test_no_damage_to_a_bundle_passes_or_crashes(archive, pen):
    for whole in (exported(archive), b"".join(write_bundle(archive))):
        for at in range(12, len(whole), 61):
            for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]):
                try:
                    assert not checked(archive, damaged).ok
                except ExeatError as error:
                    assert re.search("not a bundle|format version", error.reason)


@on_files
def test_a_bomb_takes_no_memory(archive, pen):
    start = without(exported(archive), 3, 10**6)
    bomb = gzip.compress(start) + gzip.compress(bytes(2**24), 1) * 12
    tracemalloc.start()
    try:
        assert not checked(archive, bomb).ok
        assert tracemalloc.get_traced_memory()[1] < 40 * 2**20
    finally:
        tracemalloc.stop()


def test_an_extract_has_only_its_agents_records(archive, meddler, tmp_path):
    pen = Pen(archive, agents=["lead", "payroll"])
    pen.requests("/theirs", agent="payroll").requests("/ours", agent="lead/tests", number=2)
    pen.write(slow := pen.decision("/slow", context=2)).ship("rolled")
    pen.write(pen.outcome(slow)).ship("closed")
    for agent in ("lead", "payroll"):
        archive.record("revoke", {"issuer": "local", "project": "test", "agent": agent})
    archive.record("token_new", {"name": "payroll"})
    scope = Scope("test", frozenset({("local", "lead")}))
    extract = exported(archive, scope)
    types = [orjson.loads(line)["type"] for line in extract.splitlines()[1:-1]]
    expected = "segment context decision outcome decision segment outcome segment revoke"
    assert (types, re.findall(b"payroll|theirs", extract)) == (expected.split(), [])
    assert checked(archive, extract).ok
    assert independently(archive, extract, tmp_path).stdout == "an extract, as it was signed\n"
    assert not checked(archive, without(extract, 3, 4)).ok
    with pytest.raises(ExeatError, match="extract"):
        checked(archive, extract, b"".join(write_checkpoint(archive)))
    meddler.change(1, lambda data: data.replace(b"/theirs", b"/others"))
    assert kinds(checked(archive, exported(archive, scope)).problems) == [("bad_source", None)]


@pytest.fixture
def checkpoint(archive, pen):
    return b"".join(write_checkpoint(archive))


def test_a_log_may_grow_and_be_pruned_after_a_checkpoint(archive, pen, checkpoint, clock):
    pen.requests("/d", number=2).ship("closed")
    assert held(archive, checkpoint) == []
    tidy(archive, keep=0, compress_after=0, by="ops")
    assert held(archive, checkpoint) == []
    [note] = checked(archive, exported(archive), checkpoint).notes
    assert str(note) == "the checkpoint: 2 of its segments have been pruned since"


def test_a_checkpoint_shows_a_roll_back(archive, pen, meddler):
    before, data = archive.segment(4), pen.data
    pen.requests("/d", number=2).ship()
    checkpoint = b"".join(write_checkpoint(archive))
    meddler.change(4, lambda _: data)
    meddler.set_head(4, before.token)
    assert (verify_archive(archive).ok, held(archive, checkpoint)) == (True, [("rolled_back", 5)])
    meddler.roll_back_to(3)
    assert verify_archive(archive).ok
    assert held(archive, checkpoint) == [("rolled_back", None)]
    Pen(archive).ship()
    assert held(archive, checkpoint) == [("diverged", None)]


def test_a_checkpoint_shows_a_rewrite_by_the_keys_owner(archive, pen, checkpoint, meddler):
    meddler.roll_back_to(3)
    Pen(archive, writer=pen.writer).requests("/x", "/y").ship()
    assert (verify_archive(archive).ok, held(archive, checkpoint)) == (True, [("diverged", None)])


@on_files
def test_a_changed_checkpoint_or_a_replaced_key_is_no_proof(archive, checkpoint, meddler, home):
    assert held(archive, without(checkpoint, -2, -1)) == [("bad_checkpoint", None)]
    meddler.roll_back_to(0)
    for path in (home / "keys").glob("journal*"):
        path.unlink()
    Pen(archive).ship()
    assert held(archive, checkpoint) == [("bad_checkpoint", None)]


def test_a_checkpoint_vouches_for_no_forged_head(archive, pen, meddler):
    meddler.set_head(2, archive.segment(4).token)
    with pytest.raises(ExeatError, match="segment 2 is gone or forged"):
        list(write_checkpoint(archive))
