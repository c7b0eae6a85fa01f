"""Copies into, out of and within a workspace that a sandbox may have laid traps in."""

import io
import os
import stat
import subprocess
import sys
import tarfile
import threading
import tracemalloc
from contextlib import suppress
from tempfile import TemporaryFile

import pytest

from exeat.sandboxes import transfer
from exeat.sandboxes.terms import NotFound, OverLimit
from exeat.sandboxes.trees import MAX_DEPTH, Quota, copy_tree, remove_tree
from policies.errors import ExeatError
from tests.support.lasting import BY, Yard, chunks, gathered
from tests.support.programs import ROOT


@pytest.fixture
def outside(tmp_path):
    (folder := tmp_path / "outside").mkdir()
    (folder / "secret").write_text("secret")
    yield folder
    assert [(path.name, path.read_text()) for path in folder.iterdir()] == [("secret", "secret")]


@pytest.fixture
def top(tmp_path, outside):
    (folder := tmp_path / "workspace").mkdir()
    (folder / "to-folder").symlink_to(outside)
    (folder / "to-file").symlink_to(outside / "secret")
    os.mkfifo(folder / "pipe")
    return folder


def quota(size=10**6, files=1000):
    return Quota(size, files, "max_transfer")


def read(top, path, take=transfer.read_file, **limits):
    with TemporaryFile() as file:
        take(top, path, file, quota(**limits))
        file.seek(0)
        return file.read()


def write(top, path, content=b"new", mode=0o644):
    transfer.write_file(top, path, io.BytesIO(content), mode)


def member(name, kind=tarfile.REGTYPE, **fields):
    info = tarfile.TarInfo(name)
    info.type, info.size = kind, 4 if kind == tarfile.REGTYPE else 0
    for key, value in fields.items():
        setattr(info, key, value)
    return info


def archive(*members):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as tar:
        for each in members:
            tar.addfile(each, io.BytesIO(b"data" * each.size))
    return content.getvalue()


def unpack(top, content, path="", **limits):
    with TemporaryFile(buffering=0) as file:
        file.write(content)
        transfer.unpack(top, path, file, quota(**limits))


def dig(top, depth):
    here = os.open(top, os.O_RDONLY)
    for _ in range(depth):
        os.mkdir("deep", dir_fd=here)
        above, here = here, os.open("deep", os.O_RDONLY, dir_fd=here)
        os.close(above)
    os.close(here)


@pytest.mark.parametrize(
    "path",
    ["../outside/secret", "a/../../outside/secret", "/etc/passwd", "/workspace2/x", "a\0b"],
)
def test_a_path_that_leads_outside_is_refused(top, path):
    for attempt in (read, write):
        with pytest.raises(ExeatError, match=r"outside the workspace|not a path"):
            attempt(top, path)


def test_no_link_is_followed_or_written_through(top, outside):
    for attempt in (
        lambda: read(top, "to-file"),
        lambda: read(top, "to-folder/secret"),
        lambda: read(top, "to-folder", transfer.pack),
        lambda: write(top, "to-folder/planted"),
        lambda: transfer.list_files(top, "to-folder", quota()),
        lambda: unpack(top, archive(member("planted")), "to-folder"),
        lambda: unpack(top, archive(member("to-folder/planted"))),
        lambda: unpack(top, archive(member("to-folder", tarfile.DIRTYPE, mode=0o777))),
    ):
        with pytest.raises(ExeatError, match="symbolic link"):
            attempt()
    with pytest.raises(ExeatError, match="not a plain file"):
        read(top, "pipe")
    os.link(outside / "secret", top / "hard")
    for name in ("to-file", "hard", "pipe"):
        write(top, f"/workspace/{name}", mode=0o6755)
        assert (top / name).lstat().st_mode == stat.S_IFREG | 0o755


def test_a_folder_that_is_swapped_for_a_link_meanwhile_leads_nowhere(top):
    write(top, "folder/secret", b"inside")
    done = threading.Event()

    def swap():
        while not done.is_set():
            for name in ("to-folder", "folder"):
                os.rename(top / name, top / "way")
                os.rename(top / "way", top / name)

    (swapping := threading.Thread(target=swap)).start()
    seen, tries = set(), 0
    try:
        while (tries := tries + 1) < 500 or len(seen) < 2:
            try:
                seen.add(read(top, "way/secret"))
            except ExeatError:
                seen.add(None)
    finally:
        done.set()
        swapping.join()
    assert seen == {b"inside", None}


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ([member("../outside/planted")], "outside the workspace"),
        ([member("/workspace/planted")], "absolute"),
        ([member("l", tarfile.SYMTYPE, linkname="../outside"), member("l/x")], "below one of"),
        ([member("h", tarfile.LNKTYPE, linkname="../outside/secret")], "outside the workspace"),
        ([member("h", tarfile.LNKTYPE, linkname="to-file")], "no file before it"),
        ([member("null", tarfile.CHRTYPE, devmajor=1, devminor=3)], "not a plain file"),
        ([member("fifo", tarfile.FIFOTYPE)], "not a plain file"),
        ([member("a/" * (MAX_DEPTH + 1))], "not a path"),
        ([member("x", pax_headers={"comment": "x" * 2**21})], "header has more than"),
        ([member(f"{n}") for n in range(20)], "more than 10 files"),
        ([member("a", size=600), member("b", tarfile.LNKTYPE, linkname="a")], "more than 1 kB"),
    ],
)
def test_a_hostile_archive_is_refused_before_anything_is_written(top, members, cause):
    with pytest.raises(ExeatError, match=cause):
        unpack(top, archive(member("harmless"), *members), size=1000, files=10)
    assert not (top / "harmless").exists()


def test_what_is_no_whole_archive_is_refused(top):
    for content in (b"", b"junk" * 500, archive(member("cut", size=5000))[:2000]):
        with pytest.raises(ExeatError, match="can't be read"):
            unpack(top, content)
    assert not (top / "cut").exists()


def peak_memory(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_long_names_can_not_fill_the_managers_memory(top, monkeypatch):
    (deep := top.joinpath(*["d" * 250] * 12)).mkdir(parents=True)
    for number in range(250):
        (deep / f"{number}").touch()
    with TemporaryFile() as file:
        assert peak_memory(lambda: transfer.pack(top, "", file, quota(10**7))) < 400_000

    monkeypatch.setattr(transfer, "MAX_LISTED", 100)
    with pytest.raises(OverLimit, match="more than 100 entries"):
        transfer.list_files(top, str(deep.relative_to(top)), quota())

    owned = [member(f"{n}/{'ab/' * 100}x", uname="u" * 10_000) for n in range(100)]
    content = archive(*owned, member("/refused"))

    def check():
        with pytest.raises(ExeatError, match="absolute"):
            unpack(top, content)

    assert peak_memory(check) < 500_000
    monkeypatch.setattr(transfer, "MAX_NAMES", 10_000)
    with pytest.raises(OverLimit, match="names"):
        unpack(top, content)


def test_a_folder_goes_out_and_comes_back(top, outside):
    write(top, "src/bin/tool", b"#!", 0o755)
    write(top, os.fsdecode(b"src/odd \xff\n"))
    unpack(top, read(top, "", transfer.pack), "copy")
    assert (top / "copy/src/bin/tool").stat().st_mode & 0o777 == 0o755
    assert read(top, os.fsdecode(b"copy/src/odd \xff\n")) == b"new"
    assert (top / "copy/to-folder").readlink() == outside
    listed = [(each.name, each.kind) for each in transfer.list_files(top, "copy", quota())]
    assert listed == [("src", "folder"), ("to-file", "link"), ("to-folder", "link")]
    with pytest.raises(NotFound):
        read(top, "absent")


def test_a_copy_keeps_holes_and_links_and_drops_what_is_dangerous(top, tmp_path, outside):
    with (top / "sparse").open("wb") as file:
        file.seek(2**30)
        file.write(b"middle")
        file.truncate(2**36)
    (top / "sparse").chmod(0o6755)
    (top / "sealed").mkdir(0o555)
    with suppress(PermissionError):
        os.mknod(top / "device", stat.S_IFCHR, os.makedev(1, 3))
    copy_tree(top, copy := tmp_path / "copy", quota())
    assert sorted(os.listdir(copy)) == ["sealed", "sparse", "to-file", "to-folder"]
    status = (copy / "sparse").stat()
    assert (status.st_size, stat.S_IMODE(status.st_mode)) == (2**36, 0o755)
    assert status.st_blocks < 1000
    assert status.st_mtime_ns == (top / "sparse").stat().st_mtime_ns
    with (copy / "sparse").open("rb") as file:
        file.seek(2**30)
        assert file.read(6) == b"middle"
    for path, take in (("sparse", transfer.read_file), ("", transfer.pack)):
        with pytest.raises(OverLimit):
            read(top, path, take)
    remove_tree(copy)
    assert not copy.exists()


def test_a_tree_past_a_limit_is_not_copied_and_can_still_be_removed(top, tmp_path):
    write(top, "big", b"x" * 5000)
    for limits, cause in (({"size": 1000}, "more than 1 kB"), ({"files": 2}, "2 files")):
        with pytest.raises(OverLimit, match=cause):
            copy_tree(top, tmp_path / "copy", quota(**limits))
    dig(top, 1050)
    with pytest.raises(OverLimit, match="deep"):
        copy_tree(top, tmp_path / "copy", quota())
    remove_tree(top)
    assert os.listdir(tmp_path) == ["outside"]


UNPRIVILEGED = """
import os
from pathlib import Path
from exeat.sandboxes.trees import Quota, copy_tree, remove_tree

if os.geteuid() == 0:
    os.chown(".", 65534, 65534)
    os.setuid(65534)
os.makedirs("old/sealed/fixed")
Path("old/sealed/fixed/file").write_text("work")
for path, mode in (("sealed/fixed/file", 0), ("sealed/fixed", 0o500), ("sealed", 0), ("", 0)):
    os.chmod(f"old/{path}", mode)
copy_tree(Path("old"), Path("new"), Quota(99, 9, ""))
print(Path("new/sealed/fixed/file").read_text())
for name in ("old", "new"):
    remove_tree(Path(name))
"""


def test_no_mode_keeps_an_ordinary_user_from_copying_or_removing_a_tree(tmp_path):
    argv, env = [sys.executable, "-c", UNPRIVILEGED], {"PYTHONPATH": str(ROOT)}
    ran = subprocess.run(argv, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60)
    assert (ran.stdout, ran.stderr, os.listdir(tmp_path)) == ("work\n", "", [])


@pytest.mark.slow
async def test_through_a_real_sandbox(tmp_path, monkeypatch, outside):
    profile = {"version": 1, "mounts": [f"{outside}:/lent:rw"]}
    covered = {"version": 1, "mounts": [f"{outside}:/workspace:rw"]}
    config = {"profiles": {"lent": profile, "covered": covered}}
    config["sandboxes"] = {"max_transfer": "100kB"}
    async with Yard(tmp_path, monkeypatch, config) as yard:
        with pytest.raises(ExeatError, match="a mount at /workspace"):
            await yard.create(profile="covered")
        await yard.create("box", profile="lent")
        await yard.manager.put_archive("box", "in", chunks(archive(member("a/b"))), by=BY)
        assert await yard.out("box", "echo ' more' >>in/a/b; cat in/a/b") == "data more"
        ran = await yard.run("box", f"ln -s {outside}/secret soft; ln /lent/secret hard")
        assert "cross-device" in ran.err
        with pytest.raises(ExeatError, match="symbolic link"):
            await yard.read("box", "soft")
        with pytest.raises(OverLimit, match="max_transfer"):
            await yard.write("box", "in/a/b", bytes(100_001))

        await yard.manager.hibernate("box", by=BY)
        packed = await gathered(await yard.manager.get_archive("box", "in", by=BY))
        with tarfile.open(fileobj=io.BytesIO(packed)) as tar:
            assert tar.extractfile("a/b").read() == b"data more\n"
        assert await yard.state("box") == "hibernated"
