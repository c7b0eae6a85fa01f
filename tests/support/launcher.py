"""A launcher with no sidecar, so that a runtime can be tested alone and as any user.

It reads a JSON job from its first argument. Each listener answers with its own name.
"""

import json
import os
import socket
import stat
import sys
import threading
from contextlib import closing
from pathlib import Path

import uvloop

from exeat.links import real
from exeat.runtimes.base import Command, Mount, SandboxSpec
from exeat.runtimes.namespace import linux
from exeat.runtimes.namespace.identity import make_folder, open_exactly
from exeat.runtimes.registry import find_runtime
from policies.errors import ExeatError

CLONE_NEWNS = 0x20000
SO_ORIGINAL_DST = 80
STAND_IN = "198.18.0.7"


def answer_streams(listener, name):
    while True:
        with listener.accept()[0] as client:
            reply = name
            if name == "transparent":
                target = client.getsockopt(socket.SOL_IP, SO_ORIGINAL_DST, 16)
                reply += f" {socket.inet_ntoa(target[4:8])}:{int.from_bytes(target[2:4])}"
            client.sendall(reply.encode())


def answer_queries(listener):
    while True:
        query, client = listener.recvfrom(512)
        question = query[12 : query.index(b"\0", 12) + 5]
        wants_ipv4 = question[-4:-2] == b"\0\1"
        reply = query[:2] + b"\x81\x80\0\1\0" + bytes([wants_ipv4]) + bytes(4) + question
        record = b"\xc0\x0c\0\1\0\1\0\0\0\1\0\4" + socket.inet_aton(STAND_IN)
        listener.sendto(reply + record * wants_ipv4, client)


async def launch(sandbox, job):
    listeners = await sandbox.listeners()
    for warning in sandbox.warnings:
        print("warning:", warning, file=sys.stderr)
    for name in ("proxy", "transparent", "dns_tcp"):
        arguments = (getattr(listeners, name), name)
        threading.Thread(target=answer_streams, args=arguments, daemon=True).start()
    threading.Thread(target=answer_queries, args=(listeners.dns_udp,), daemon=True).start()
    return await sandbox.run(Command(job["argv"], {"TERM": "dumb"}, {}))


def become(user):
    """Drop from root. Python may be in root's home, so open a way to it in a private view."""
    linux.call("unshare", CLONE_NEWNS)
    root = os.open("/", os.O_PATH)
    linux.restrict(root, 0)
    needed = {real(sys.prefix), real(sys.base_prefix), Path(__file__).resolve().parents[2]}
    closed = {up for path in needed for up in (path, *path.parents) if not up.stat().st_mode & 1}
    trees = {path: linux.clone_tree(root, str(path)) for path in sorted(needed)}
    for folder in sorted(closed - needed, reverse=True):
        linux.attach(linux.new_filesystem("tmpfs", mode="755"), os.open(folder, os.O_PATH))
    for path, tree in trees.items() if closed else ():
        linux.attach(tree, open_exactly(root, str(path), make_folder))
    for stream in (0, 1, 2):
        if stat.S_ISFIFO(os.fstat(stream).st_mode):
            os.fchown(stream, user, user)
    os.setgroups([])
    os.setresgid(user, user, user)
    os.setresuid(user, user, user)
    os.execv(sys.executable, sys.orig_argv)


def main(job):
    if job.get("user", os.getuid()) != os.getuid():
        become(job["user"])

    def paths(key):
        return tuple(map(Path, job.get(key, ())))

    spec = SandboxSpec(
        Path(job["home"]),
        Mount(Path.cwd(), Path.cwd(), writable=job.get("workspace_writable", True)),
        tuple(Mount(Path(a), Path(b), writable) for a, b, writable in job.get("mounts", ())),
        search_path=paths("search_path"),
        hidden=paths("hidden"),
        read_only=paths("read_only"),
        image=job.get("image"),
    )
    os.environ["HOME"] = job["user_home"]
    try:
        with closing(find_runtime(job.get("runtime", "namespace")).create(spec)) as sandbox:
            return uvloop.run(launch(sandbox, job))
    except ExeatError as error:
        print("error:", error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main(json.loads(sys.argv[1])))
