"""Reads, copies and removes folders that a sandbox has written, and may be writing still.

Each step goes from an open folder to one name in it, and follows no link. So whatever is swapped
meanwhile, nothing is reached but what lies below the first folder.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from exeat.runtimes.namespace import linux
from exeat.sandboxes.terms import OverLimit
from policies.units import format_size

MAX_DEPTH = 128
PERMISSIONS = 0o777  # and never set-user-ID, set-group-ID or sticky

_FICLONE = 0x40049409


@dataclass(slots=True)
class Quota:
    max_bytes: int
    max_files: int
    setting: str
    """The key that sets `max_bytes`."""
    bytes: int = 0
    files: int = 0

    def count(self, depth: int) -> None:
        self.files += 1
        if self.files > self.max_files:
            reason = f"there are more than {self.max_files} files"
            raise OverLimit(reason, "remove some, or raise sandboxes.max_files")
        if depth > MAX_DEPTH:
            raise OverLimit(f"folders lie more than {MAX_DEPTH} deep", "remove the deepest")

    def spend(self, size: int) -> None:
        self.bytes += size
        if self.bytes > self.max_bytes:
            reason = f"that is more than {format_size(self.max_bytes)}"
            raise OverLimit(reason, f"make it smaller, or raise sandboxes.{self.setting}")


@contextmanager
def opened(name: str | Path, folder: int | None, kind: int = stat.S_IFDIR) -> Iterator[int]:
    """A folder or a plain file, for reading. Any other kind is never opened: a pipe would block."""
    handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        mode, itself = os.fstat(handle).st_mode, f"/proc/self/fd/{handle}"
        if stat.S_IFMT(mode) != kind:
            other = errno.ENOTDIR if kind == stat.S_IFDIR else errno.EINVAL
            number = {stat.S_IFLNK: errno.ELOOP, stat.S_IFDIR: errno.EISDIR}.get(
                stat.S_IFMT(mode), other
            )
            raise OSError(number, os.strerror(number), name)
        needed = stat.S_IRUSR | (stat.S_IXUSR if kind == stat.S_IFDIR else 0)
        if mode & needed != needed and os.geteuid():  # or one chmod would stop every checkpoint
            os.chmod(itself, mode & PERMISSIONS | needed)
        descriptor = os.open(itself, os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def entries(folder: int) -> Iterator[tuple[str, os.stat_result]]:
    with os.scandir(folder) as listing:
        for entry in listing:
            try:
                status = entry.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            yield entry.name, status


def copy_tree(source: Path, target: Path, quota: Quota) -> None:
    """Folders, plain files and links. `target` is made, and is on the disk when this returns."""
    target.mkdir(mode=0o700)
    try:
        with opened(source, None) as old, opened(target, None) as new:
            _copy_folder(old, new, quota, 0)
            linux.call("syncfs", new)
    except BaseException:
        remove_tree(target)
        raise


def remove_tree(top: Path) -> None:
    """However deep it is, and whatever its modes. No process may be writing in it."""
    if not top.exists():
        return
    with opened(top, None) as folder:
        os.fchmod(folder, 0o700)
        while os.listdir(folder):
            _empty(folder, folder, 0)
    top.rmdir()


def _copy_folder(old: int, new: int, quota: Quota, depth: int) -> None:
    for name, status in entries(old):
        quota.count(depth)
        with suppress(FileNotFoundError):  # removed since it was listed
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(name, dir_fd=old), name, dir_fd=new)
            elif stat.S_ISDIR(status.st_mode):
                os.mkdir(name, 0o700, dir_fd=new)
                with opened(name, old) as below, opened(name, new) as copy:
                    _copy_folder(below, copy, quota, depth + 1)
                    _stamp(copy, os.fstat(below))
            elif stat.S_ISREG(status.st_mode):
                with opened(name, old, stat.S_IFREG) as file:
                    copy = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=new)
                    try:
                        _copy_data(file, copy, quota)
                    finally:
                        os.close(copy)


def _copy_data(file: int, copy: int, quota: Quota) -> None:
    """By reflink, where the file system has it. A hole stays a hole, and costs nothing."""
    status = os.fstat(file)
    try:
        fcntl.ioctl(copy, _FICLONE, file)
        quota.spend(min(status.st_size, status.st_blocks * 512))
    except OSError:
        for start, end in _extents(file, status.st_size):
            quota.spend(end - start)
            os.lseek(copy, start, os.SEEK_SET)
            while start < end and (sent := os.sendfile(copy, file, start, end - start)):
                start += sent
        os.ftruncate(copy, status.st_size)
    _stamp(copy, status)


def _extents(file: int, size: int) -> Iterator[tuple[int, int]]:
    end = 0
    try:
        while end < size and (start := os.lseek(file, end, os.SEEK_DATA)) < size:
            end = min(os.lseek(file, start, os.SEEK_HOLE), size)
            yield start, end
    except OSError as error:
        if error.errno != errno.ENXIO:  # no data follows
            raise


def _stamp(copy: int, status: os.stat_result) -> None:
    os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
    os.fchmod(copy, status.st_mode & PERMISSIONS)


def _empty(folder: int, top: int, depth: int) -> None:
    """What lies too deep is moved to `top`, for the next round."""
    for name, status in entries(folder):
        if not stat.S_ISDIR(status.st_mode):
            os.unlink(name, dir_fd=folder)
            continue
        with opened(name, folder) as below:
            os.fchmod(below, 0o700)
            if depth >= MAX_DEPTH:
                os.rename(name, os.urandom(12).hex(), src_dir_fd=folder, dst_dir_fd=top)
                continue
            _empty(below, top, depth + 1)
        os.rmdir(name, dir_fd=folder)
