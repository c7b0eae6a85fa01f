"""What the kubelet gives the program in a pod's sidecar container."""

import argparse
import asyncio
import json
import os
import re
import signal
import socket
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from exeat.home import state_home
from exeat.kubernetes import layout
from policies.errors import ExeatError

CLAIM_CHECK = 0.1  # seconds

_LINE = re.compile(r'^([^=\n]+)="(.*)"$', re.MULTILINE)  # as the downward API writes a map


class Claim(NamedTuple):
    agent: str
    task: str | None


@dataclass(frozen=True, slots=True)
class Surroundings:
    sandbox: str
    """NAMESPACE/POD, its name in the log."""
    placeholders: dict[str, str]
    ca_file: Path | None
    home: Path

    @classmethod
    def read(cls) -> Self:
        try:
            names = (os.environ[each] for each in (layout.NAMESPACE_VARIABLE, layout.NAME_VARIABLE))
            sandbox = "/".join(names)
            placeholders = json.loads(os.environ[layout.PLACEHOLDERS_VARIABLE])
        except (KeyError, ValueError):
            raise ExeatError(
                "this command runs in the container that exeat adds to a pod",
                "annotate the pod, or use `exeat serve`",
            ) from None
        home, ca_file = state_home(), None
        home.mkdir(parents=True, exist_ok=True)
        if certificates := os.environ.get(layout.CA_VARIABLE):
            (ca_file := home / "cluster-ca.pem").write_text(certificates)
        return cls(sandbox, placeholders, ca_file, home)

    def claim(self) -> Claim | None:
        """The first that the pod's annotations ever made, even before a restart."""
        kept = self.home / "claim-v1.json"
        with suppress(FileNotFoundError):
            return Claim(**json.loads(kept.read_text()))
        # One file, so that an agent is never seen without the task that came with it.
        annotations = dict(_LINE.findall(layout.ANNOTATIONS_FILE.read_text(errors="replace")))
        if layout.AGENT not in annotations:
            return None
        claim = Claim(annotations[layout.AGENT], annotations.get(layout.TASK))
        draft = kept.with_suffix(".draft")
        draft.write_text(json.dumps(claim._asdict()))
        draft.replace(kept)
        return claim

    async def claimed(self) -> Claim:
        while (claim := self.claim()) is None:
            await asyncio.sleep(CLAIM_CHECK)
        return claim


def add_isolation(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--isolation",
        choices=("container", "kernel", "vm"),
        default="container",
        help="what the pod's RuntimeClass gives (default: container)",
    )


def listen(port: int, host: str = "127.0.0.1", kind: int = socket.SOCK_STREAM) -> socket.socket:
    try:
        if kind == socket.SOCK_STREAM:
            return socket.create_server((host, port), backlog=1024)
        datagrams = socket.socket(socket.AF_INET, kind)
        datagrams.bind((host, port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise ExeatError(
            f"can't listen on the port {port}: {cause}", "the workload must leave it free"
        ) from None
    return datagrams


async def until_stopped(work: Coroutine[Any, Any, None]) -> None:
    """Run `work`, and wait for SIGTERM even after it has ended. Its exception is raised."""
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    working, stopping = asyncio.create_task(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait((working, stopping), return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
        await stopping
    finally:
        working.cancel()
        stopping.cancel()
