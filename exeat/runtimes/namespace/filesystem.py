"""Builds the sandbox's root from a list of steps."""

import errno
import os
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import PurePath

from exeat.runtimes.namespace import linux
from exeat.runtimes.namespace.identity import make_folder, open_exactly
from exeat.runtimes.steps import Kind, Step

_DEVICES = ("null", "zero", "full", "random", "urandom", "tty")
_DEVICE_LINKS = {
    "fd": "/proc/self/fd",
    "stdin": "/proc/self/fd/0",
    "stdout": "/proc/self/fd/1",
    "stderr": "/proc/self/fd/2",
    "ptmx": "pts/ptmx",
}
_SCRATCH = ("/tmp", "/var/tmp", "/run", "/dev/shm")
_KERNEL_CONTROLS = ("/proc/sys", "/proc/sysrq-trigger", "/proc/irq", "/proc/bus")
_KERNEL_LISTS = ("/proc/keys", "/proc/kcore", "/proc/timer_list", "/sys/firmware")
_SEALED = linux.READ_ONLY | linux.NO_SETUID | linux.NO_DEVICES


class Root:
    """Assembled out of sight, then entered."""

    def __init__(self) -> None:
        host = os.open("/", os.O_PATH)
        linux.restrict(host, 0)
        # Holds the files that are laid over others, and is dropped with the host's root.
        self._stage = linux.new_filesystem("tmpfs", mode="755")
        self._staged = 0
        self._has_image = False
        self.listings: dict[str, list[str]] = {}
        """The entries of each folder that was rebuilt."""
        _attach(self._stage, os.open("/tmp", os.O_PATH))
        self._root = linux.new_filesystem("tmpfs", mode="755")
        _attach(self._root, open_exactly(self._stage, "root", make_folder))
        self._to_seal = [self._root]
        os.close(host)

    def add_image(self, left_out: Iterable[str], targets: Iterable[str]) -> None:
        """Start from this process's root, read-only, with room for mounts at `targets`."""
        self._has_image = True
        image = os.open("/", os.O_RDONLY)
        own = {"dev", "proc", "run", "sys", "tmp", *left_out}
        _copy_entries(image, set(os.listdir(image)) - own, self._root, _SEALED)
        os.close(image)
        # Parents first, as for all steps. Nothing is ever written to the image.
        for folder in sorted({up for t in (*targets, *_SCRATCH) for up in PurePath(t).parents})[1:]:
            self.take(Step(Kind.OMIT, str(folder)), {})
        self.listings.clear()

    def add_kernel_folders(self, proc: int | None = None) -> None:
        """A process that is outside the sandbox's list of processes must bring `proc`."""
        for path in _SCRATCH:
            self._mount(linux.new_filesystem("tmpfs", mode="1777"), path)
        for name in _DEVICES:
            device = linux.clone_tree(linux.HERE, f"/dev/{name}")
            linux.restrict(device, linux.READ_ONLY)  # the node's mode; writing to it still works
            self._mount(device, f"/dev/{name}")
        for name, destination in _DEVICE_LINKS.items():
            self._link(f"/dev/{name}", destination)
        self._mount(linux.new_filesystem("devpts", linux.NO_SETUID, ptmxmode="666"), "/dev/pts")
        self._mount(proc or linux.new_filesystem("proc"), "/proc")
        with suppress(PermissionError):  # some containers forbid it, and little needs it
            self._mount(linux.new_filesystem("sysfs", _SEALED), "/sys")
        for path in _KERNEL_CONTROLS:
            with suppress(FileNotFoundError):
                rebind(self._root, path, linux.READ_ONLY)
        for path in _KERNEL_LISTS:
            with suppress(FileNotFoundError):
                self._cover(path)

    def take(self, step: Step, trees: Mapping[Step, int]) -> None:
        match step.kind:
            case Kind.SHOW | Kind.LEND:
                self._mount(trees[step], step.target)
            case Kind.SCRATCH:
                self._mount(linux.new_filesystem("tmpfs", mode="700"), step.target)
            case Kind.LINK:
                self._link(step.target, step.source)
            case Kind.PIN:
                with suppress(FileNotFoundError):  # a socket's folder may have gone with it
                    rebind(self._root, step.target, 0)
            case Kind.PROTECT:
                rebind(self._root, step.target, linux.READ_ONLY)
            case Kind.HIDE:
                self._cover(step.target)
            case Kind.OMIT | Kind.KEEP:
                # What this process can't reach, the sandbox can't, and the folder is read-only.
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    self._rebuild(open_exactly(self._root, step.target), step)
            case Kind.BLOCK:
                with suppress(FileNotFoundError, PermissionError):
                    self._cover(step.target)

    def cover_private_files(self, top: str) -> None:
        """For a sandbox that is still root: hide what other users can't read."""
        for folder, folders, files, descriptor in os.fwalk(top.lstrip("/"), dir_fd=self._root):
            for name in (*folders, *files):
                if not os.lstat(name, dir_fd=descriptor).st_mode & stat.S_IROTH:
                    self._cover(f"{folder}/{name}")

    def lay(self, path: str, content: bytes) -> None:
        """Put a read-only file at `path`, over any file or link that is there."""
        self._staged += 1
        name = str(self._staged)
        mode = 0o555 if content.startswith(b"#!") else 0o444
        with open(os.open(name, os.O_CREAT | os.O_WRONLY, mode, dir_fd=self._stage), "wb") as file:
            file.write(content)
        tree = linux.clone_tree(self._stage, name)
        linux.restrict(tree, _SEALED)
        try:
            self._mount(tree, path, over_link=True)
        except OSError as error:
            # Such as the host's bundle of roots, in an image that keeps its own elsewhere.
            if not (self._has_image and error.errno == errno.EROFS):
                raise

    def enter(self) -> None:
        for tree in self._to_seal:
            linux.restrict(tree, _SEALED, recursive=False)
        linux.switch_root(self._root)
        for descriptor in (self._stage, *self._to_seal):
            os.close(descriptor)

    def _mount(self, tree: int, path: str, *, over_link: bool = False) -> None:
        target = open_exactly(self._root, path, make_folder if _is_folder(tree) else _make_file)
        if stat.S_ISLNK(os.fstat(target).st_mode) and not over_link:
            raise OSError(0, "a symbolic link is in the way")
        _attach(tree, target)
        os.close(tree)

    def _link(self, path: str, destination: str) -> None:
        def create(folder: int, name: str) -> None:
            os.symlink(destination, name, dir_fd=folder)

        os.close(open_exactly(self._root, path, create))

    def _cover(self, path: str) -> None:
        target = open_exactly(self._root, path)
        if _is_folder(target):
            self._empty(target)
        else:
            self.lay(path, b"")
        os.close(target)

    def _empty(self, folder: int) -> int:
        tree = linux.new_filesystem("tmpfs", mode="755")
        linux.attach(tree, folder)
        self._to_seal.append(tree)  # not yet: later steps may need mount points in it
        return tree

    def _rebuild(self, folder: int, step: Step) -> None:
        """Cover the folder with an empty one, and bring back the entries that should show."""
        names: set[str] = set()
        with suppress(PermissionError):
            listing = os.open(".", os.O_RDONLY, dir_fd=folder)
            names = set(os.listdir(listing))
            os.close(listing)
        names = names & {*step.names} if step.kind == Kind.KEEP else names - {*step.names}
        self.listings[step.target] = sorted(names)
        _copy_entries(folder, names, self._empty(folder))
        os.close(folder)


def _copy_entries(folder: int, names: Iterable[str], copy: int, attributes: int = 0) -> None:
    for name in names:
        with suppress(FileNotFoundError):  # removed since it was listed
            mode = os.lstat(name, dir_fd=folder).st_mode
            if stat.S_ISLNK(mode):
                os.symlink(os.readlink(name, dir_fd=folder), name, dir_fd=copy)
            elif stat.S_ISDIR(mode) or stat.S_ISREG(mode):
                tree = linux.clone_tree(folder, name)
                if attributes:
                    linux.restrict(tree, attributes)
                create = make_folder if stat.S_ISDIR(mode) else _make_file
                _attach(tree, open_exactly(copy, name, create))
                os.close(tree)


def rebind(root: int, path: str, attributes: int) -> None:
    """Mount `path` on itself. The kernel won't rename or remove a mount point."""
    target = open_exactly(root, path)
    tree = linux.clone_tree(target)
    linux.restrict(tree, attributes)
    _attach(tree, target)
    os.close(tree)


def _attach(tree: int, target: int) -> None:
    linux.attach(tree, target)
    os.close(target)


def _is_folder(descriptor: int) -> bool:
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def _make_file(folder: int, name: str) -> None:
    os.mknod(name, 0o644 | stat.S_IFREG, dir_fd=folder)
