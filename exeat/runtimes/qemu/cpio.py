"""Writes the kernel's initramfs format, "newc". Archives may be joined end to end."""

import stat
from collections.abc import Mapping
from pathlib import PurePosixPath


def archive(files: Mapping[str, bytes]) -> bytes:
    folders = {str(folder) for name in files for folder in PurePosixPath(name).parents[:-1]}
    entries = [(name, stat.S_IFDIR, b"") for name in sorted(folders)]
    entries += [(name, stat.S_IFREG, content) for name, content in files.items()]
    return b"".join(_entry(*entry) for entry in (*entries, ("TRAILER!!!", 0, b"")))


def _entry(name: str, kind: int, content: bytes) -> bytes:
    path = name.encode() + b"\0"
    # inode, mode, user, group, links, time, size, four device numbers, name size, checksum
    fields = (0, kind | 0o755, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(path), 0)
    return _padded(b"070701" + b"".join(b"%08X" % n for n in fields) + path) + _padded(content)


def _padded(data: bytes) -> bytes:
    return data + bytes(-len(data) % 4)
