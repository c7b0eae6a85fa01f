"""Files into and out of a workspace, by the steps of `trees.py`. All of it blocks.

A file is written under a new name and renamed, so that nothing is ever written through a link,
symbolic or hard. The kernel lets no sandbox make a hard link to a file of another mount.
"""

import errno
import io
import math
import os
import shutil
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import IO, Literal

from exeat.sandboxes.terms import WORKSPACE, FileInfo, NotFound, OverLimit
from exeat.sandboxes.trees import MAX_DEPTH, PERMISSIONS, Quota, entries, opened
from policies.errors import ExeatError

MAX_PATH = 4096
# These are held in memory, by the process that serves every sandbox.
MAX_LISTED = 100_000  # entries of one folder
MAX_NAMES = 200_000_000  # characters of one archive's paths and links
_MAX_HEADER = 1 << 16  # bytes, for one member: tarfile would read any number into memory
_MAX_GLOBALS = 64  # fields in global headers, which tarfile copies into each member
_KINDS: dict[int, Literal["file", "folder", "link"]] = {
    stat.S_IFREG: "file",
    stat.S_IFDIR: "folder",
    stat.S_IFLNK: "link",
}
_CAUSES = {
    errno.ELOOP: "it is or passes through a symbolic link, and those are never followed",
    errno.EINVAL: "it is not a plain file",
    errno.EISDIR: "it is a folder",
    errno.ENOTDIR: "a file is where a folder should be",
}


def names_in(path: str) -> list[str]:
    """The steps from the workspace to `path`."""
    inner = path.removeprefix(WORKSPACE) if f"{path}/".startswith(f"{WORKSPACE}/") else path
    names = [name for name in inner.split("/") if name not in ("", ".")]
    if (inner == path and path.startswith("/")) or ".." in names:
        hint = f"give a path below {WORKSPACE}, with no .."
        raise ExeatError(f"{path[:200]!r} is outside the workspace", hint)
    with suppress(UnicodeError):
        if "\0" not in path and len(os.fsencode(path)) <= MAX_PATH and len(names) <= MAX_DEPTH:
            return names
    limits = f"one may have {MAX_PATH} bytes and {MAX_DEPTH} parts, and no NUL"
    raise ExeatError(f"{path[:200]!r} is not a path", limits)


def write_file(workspace: Path, path: str, content: IO[bytes], mode: int) -> None:
    *above, name = names_in(path) or ["."]
    with _explained("write", path), _folder(workspace, above, make=True) as folder:
        if name == ".":
            raise IsADirectoryError(errno.EISDIR, "")
        _replace(folder, name, partial(_fill, content, mode, None))


def read_file(workspace: Path, path: str, into: IO[bytes], quota: Quota) -> int:
    """Returns its mode."""
    *above, name = names_in(path) or ["."]
    with (
        _explained("read", path),
        _folder(workspace, above) as folder,
        opened(name, folder, stat.S_IFREG) as file,
    ):
        status = os.fstat(file)
        quota.spend(left := status.st_size)  # and no more, though it may be growing
        while left and (sent := os.sendfile(into.fileno(), file, None, left)):
            left -= sent
        return status.st_mode & PERMISSIONS


def list_files(workspace: Path, path: str, quota: Quota) -> tuple[FileInfo, ...]:
    found: list[FileInfo] = []
    with _explained("list", path), _folder(workspace, names_in(path)) as folder:
        for name, status in entries(folder):
            quota.count(0)
            if len(found) >= MAX_LISTED:
                reason = f"{path[:200]!r} has more than {MAX_LISTED} entries"
                raise OverLimit(reason, "list it with a command, in the sandbox")
            kind, mode = _KINDS.get(stat.S_IFMT(status.st_mode)), status.st_mode & PERMISSIONS
            found.append(FileInfo(name, kind or "other", status.st_size, mode, status.st_mtime))
    return tuple(sorted(found, key=lambda each: each.name))


def pack(workspace: Path, path: str, into: IO[bytes], quota: Quota) -> None:
    """What the folder `path` holds, as a tar archive. Links stay links."""
    with (
        _explained("read", path),
        _folder(workspace, names_in(path)) as folder,
        tarfile.open(fileobj=into, mode="w") as archive,
    ):
        _pack(folder, [], archive, quota)


def unpack(
    workspace: Path,
    path: str,
    content: IO[bytes],
    quota: Quota,
    admit: Callable[[list[str], tarfile.TarInfo], bool] | None = None,
) -> None:
    """Into the folder `path`. The whole archive is checked before anything is written.

    `admit` sees each member first. It may change the mode, or return False to leave it out.
    """
    top = names_in(path)
    try:
        with tarfile.open(fileobj=(source := _Rationed(content)), mode="r:") as archive:
            members = list(_checked(_members(archive, source), quota, len(top)))
            members = [each for each in members if not admit or admit(each[0].split("/"), each[1])]
            with _explained("write", path), _folder(workspace, top, make=True):
                pass
            for name, member in members:
                with _explained("write", "/".join([*top, name])):
                    _unpack(workspace, [*top, *name.split("/")], member, archive)
    except (tarfile.TarError, RecursionError, ValueError, OverflowError) as error:
        raise ExeatError(f"the archive can't be read: {error}", "send a plain tar") from None


def _pack(folder: int, above: list[str], archive: tarfile.TarFile, quota: Quota) -> None:
    for name, status in entries(folder):
        quota.count(len(above))
        archive.members.clear()  # type: ignore[attr-defined]  # or it would keep every name
        member = tarfile.TarInfo("/".join([*above, name]))
        member.mode, member.mtime = status.st_mode & PERMISSIONS, int(status.st_mtime)
        quota.spend(tarfile.BLOCKSIZE + len(member.name))
        with suppress(FileNotFoundError):  # removed since it was listed
            if stat.S_ISLNK(status.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(name, dir_fd=folder)
                quota.spend(len(member.linkname))
                archive.addfile(member)
            elif stat.S_ISDIR(status.st_mode):
                member.type = tarfile.DIRTYPE
                with opened(name, folder) as below:
                    archive.addfile(member)
                    _pack(below, [*above, name], archive, quota)
            elif stat.S_ISREG(status.st_mode):
                with opened(name, folder, stat.S_IFREG) as file:
                    member.size = os.fstat(file).st_size
                    quota.spend(member.size)
                    archive.addfile(member, io.BufferedReader(io.FileIO(file, closefd=False)))


def _members(archive: tarfile.TarFile, source: "_Rationed") -> Iterator[tarfile.TarInfo]:
    named = 0
    for member in archive:
        if (named := named + len(member.name) + len(member.linkname)) > MAX_NAMES:
            reason = f"the archive's names have more than {MAX_NAMES} characters in all"
            raise OverLimit(reason, "send it in parts")
        if len(archive.pax_headers) > _MAX_GLOBALS:
            raise tarfile.ReadError(f"its global headers have more than {_MAX_GLOBALS} fields")
        member.pax_headers, member.uname, member.gname = {}, "", ""
        source.ration = _MAX_HEADER
        yield member
    source.ration = math.inf


def _checked(
    members: Iterable[tarfile.TarInfo], quota: Quota, depth: int
) -> Iterator[tuple[str, tarfile.TarInfo]]:
    """A hard link comes back as the file that it names, and is unpacked as a copy."""
    files: dict[str, tarfile.TarInfo] = {}
    leaves: set[str] = set()
    for member in members:
        what = f"the archive's {member.name[:200]!r}"
        if member.name.startswith("/"):
            raise ExeatError(f"{what} is an absolute path")
        path = "/".join(names := names_in(member.name))
        quota.count(depth + len(names))
        if not leaves.isdisjoint(accumulate(names[:-1], "{}/{}".format)):
            raise ExeatError(f"{what} lies below one of its own links or files")
        if member.islnk():
            if not (original := files.get("/".join(names_in(member.linkname)))):
                raise ExeatError(f"{what} is a hard link to no file before it")
            member = original
        if member.issparse() or not (member.isreg() or member.isdir() or member.issym()):
            raise ExeatError(f"{what} is not a plain file, a folder or a link")
        if member.size < 0 or not (names or member.isdir()):
            raise ExeatError(f"{what} is malformed")
        if member.isreg():
            quota.spend(member.size)
            files[path] = member
        if not member.isdir():
            leaves.add(path)
        if names:
            yield path, member


def _unpack(
    workspace: Path, names: list[str], member: tarfile.TarInfo, archive: tarfile.TarFile
) -> None:
    with _folder(workspace, names if member.isdir() else names[:-1], make=True) as folder:
        if member.isdir():
            os.fchmod(folder, member.mode & PERMISSIONS | stat.S_IRWXU)
        elif member.issym():
            _replace(folder, names[-1], lambda at, new: os.symlink(member.linkname, new, dir_fd=at))
        elif content := archive.extractfile(member):
            _replace(folder, names[-1], partial(_fill, content, member.mode, member.mtime))


def _replace(folder: int, name: str, create: Callable[[int, str], None]) -> None:
    draft = f".exeat-{os.urandom(8).hex()}"
    try:
        create(folder, draft)
        os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    except BaseException:
        with suppress(OSError):
            os.unlink(draft, dir_fd=folder)
        raise


def _fill(content: IO[bytes], mode: int, modified: float | None, folder: int, name: str) -> None:
    descriptor = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    with open(descriptor, "wb") as file:
        shutil.copyfileobj(content, file)
        file.flush()
        os.fchmod(descriptor, mode & PERMISSIONS)
        if modified is not None:
            os.utime(descriptor, (modified, modified))


@contextmanager
def _folder(workspace: Path, names: Sequence[str], *, make: bool = False) -> Iterator[int]:
    with ExitStack() as stack:
        here = stack.enter_context(opened(workspace, None))
        for name in names:
            if make:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o755, dir_fd=here)
            here = stack.enter_context(opened(name, here))
        yield here


@contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFound(f"the workspace has no {path[:200]!r}") from None
    except OSError as error:
        why = _CAUSES.get(error.errno or 0) or error.strerror or "it changed meanwhile"
        raise ExeatError(f"can't {verb} {path[:200]!r}: {why}") from None


class _Rationed(io.FileIO):
    def __init__(self, content: IO[bytes]) -> None:
        super().__init__(content.fileno(), closefd=False)
        self.seek(0)
        self.ration: float = _MAX_HEADER

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self.ration:
            raise tarfile.ReadError(f"a header has more than {_MAX_HEADER} bytes")
        self.ration -= size
        return super().read(size)
