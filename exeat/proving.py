"""Verifying, exporting and pruning a log, the same on this machine and at a broker."""

import io
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from broker import keyfiles
from broker.database import explained
from broker.keys import kept_in
from broker.proof.archive import Archive, open_archive
from broker.proof.bundles import is_extract, verify_bundle, write_bundle
from broker.proof.checkpoints import Checkpoint, write_checkpoint
from broker.proof.config import Retention
from broker.proof.envelope import Envelope, Unproven
from broker.proof.keyring import PublicKeys
from broker.proof.report import Finding, Progress, Report
from broker.proof.retention import Tidied
from broker.proof.work import PruneOrder, Step
from broker.verify import verify_archive
from exeat.config import Config
from exeat.home import state_home
from policies.errors import ExeatError

if TYPE_CHECKING:
    from broker.stores.config import PostgresConfig
    from broker.stores.postgres import Postgres
    from exeat.office.client import BrokerClient

SILENCE = 3600  # seconds: an extract sends nothing while the broker reads others' records
_PIECE = 2**16


class LocalLog:
    def __init__(
        self, archive: Archive, name: str, config: Config | None, postgres: "Postgres | None"
    ) -> None:
        self.name = name
        self._archive = archive
        self._config = config
        self._postgres = postgres

    def keys(self) -> PublicKeys:
        return self._archive.keys

    def verify(
        self, checkpoint: BinaryIO | None, progress: Progress, index: bool = False
    ) -> Report:
        pins = Checkpoint(checkpoint, self.keys()) if checkpoint else None
        report = _with_checkpoint(verify_archive(self._archive, pins or (), progress), pins)
        if index and report.ok:
            from broker.search.comparison import compare  # not for a plain check to load
            from broker.search.log import open_log as open_index
            from exeat.auditing.local import local_log

            home, postgres = state_home(), self._postgres
            with (
                closing(open_index(self._archive, home, postgres))
                if postgres
                else local_log(home) as log
            ):
                compare(log, report, progress)
        return report

    def checkpoint(self) -> Iterator[bytes]:
        return write_checkpoint(self._archive)

    def bundle(self, progress: Progress) -> Iterator[bytes]:
        return write_bundle(self._archive, None, progress)

    def prune(self, order: PruneOrder, by: str, progress: Progress) -> Tidied:
        from exeat.outlets.holds import collectors_hold  # which verifying has no need to load

        rules = self._config.retention if self._config else Retention()
        with collectors_hold(self._config, state_home(), self._archive, self._postgres) as awaited:
            return order.carry_out(self._archive, rules, by, progress, awaited)


class RemoteLog:
    def __init__(self, client: "BrokerClient") -> None:
        self.name = f"audit log at {client.url}"
        self._client = client

    def keys(self) -> PublicKeys:
        jwks = self._client.get("/v1/proof/keys", bytes)
        return PublicKeys(keyfiles.parse_public_keys(jwks, "the broker's answer"))

    def verify(
        self, checkpoint: BinaryIO | None, progress: Progress, index: bool = False
    ) -> Report:
        """A checkpoint is there to catch the broker, so then the records are checked here."""
        if checkpoint:
            keys = self.keys()
            with self._client.stream("GET", "/v1/proof/bundle", timeout=SILENCE) as reply:
                report = check_bundle(reply, 0, keys, checkpoint, progress)[0]
            if not (index and report.ok):
                return report
        path = "/v1/proof/verify?index=true" if index else "/v1/proof/verify"
        return self._result("GET", path, None, "report", Report, progress)

    def checkpoint(self) -> Iterator[bytes]:
        with self._client.stream("GET", "/v1/proof/checkpoint") as reply:
            yield from iter(lambda: reply.read(_PIECE), b"")

    def bundle(self, progress: Progress) -> Iterator[bytes]:
        with self._client.stream("GET", "/v1/proof/bundle", timeout=SILENCE) as reply:
            watched = _Watched(reply, 0, progress)
            yield from iter(lambda: watched.read(_PIECE), b"")

    def prune(self, order: PruneOrder, by: str, progress: Progress) -> Tidied:
        """The broker knows who asks."""
        return self._result("POST", "/v1/proof/prune", order, "tidied", Tidied, progress)

    def _result[T](
        self, method: str, path: str, body: object, member: str, kind: type[T], progress: Progress
    ) -> T:
        with self._client.stream(method, path, body=body) as reply:
            for line in iter(lambda: reply.readline(2**24), b""):
                try:
                    step = Step.model_validate_json(line)
                except ValueError:
                    break
                if isinstance(result := getattr(step, member), kind):
                    return result
                progress(step.done, step.total)
        raise ExeatError(f"{self._client.url} did not finish", "see its log, and try again")


@contextmanager
def open_log(
    client: "BrokerClient | None", config: Config | None
) -> Iterator[LocalLog | RemoteLog]:
    """With a broker's own configuration, its stores and keys are read directly."""
    if client:
        yield RemoteLog(client)
        return
    home, postgres = state_home(), None
    name = f"audit log in {home}"
    with ExitStack() as stack:
        if config and config.service.keys:
            stack.enter_context(kept_in(home, config.service.keys))
        if config and config.stores.postgres:
            name = "audit log in PostgreSQL"
            postgres = stack.enter_context(closing(_connected(config.stores.postgres)))
        archive = stack.enter_context(closing(open_archive(home, postgres)))
        stack.enter_context(explained(f"use the {name}"))
        yield LocalLog(archive, name, config, postgres)


def check_bundle(
    file: BinaryIO, size: int, keys: PublicKeys, checkpoint: BinaryIO | None, progress: Progress
) -> tuple[Report, Envelope | None]:
    watched = io.BufferedReader(_Watched(file, size, progress), _PIECE)
    try:
        bundle = Envelope(watched, "bundle", keys)
    except Unproven as error:
        return Report(problems=[Finding("bad_bundle", "the bundle", None, error.reason)]), None
    if checkpoint and is_extract(bundle):
        reason = "an extract of some teams' records can't be held against a checkpoint"
        raise ExeatError(reason, "ask an auditor of every team")
    pins = Checkpoint(checkpoint, bundle.keys) if checkpoint else None
    return _with_checkpoint(verify_bundle(bundle, pins or ()), pins), bundle


def save(pieces: Iterable[bytes], path: Path) -> None:
    """It appears whole or not at all, and only its owner can read it."""
    if os.path.lexists(path):
        raise ExeatError(f"{path} exists", "it may be evidence: give another name, or remove it")
    try:
        with tempfile.TemporaryDirectory(dir=path.parent, prefix=".exeat-") as folder:
            draft = Path(folder) / "draft"
            draft.touch(0o600)
            with draft.open("wb") as file:
                file.writelines(pieces)
                file.flush()
                os.fsync(file.fileno())
            draft.rename(path)
    except OSError as error:
        raise ExeatError(f"cannot write {path}: {error.strerror}") from None


def _with_checkpoint(report: Report, pins: Checkpoint | None) -> Report:
    if pins and pins.problem:
        report.problems.insert(0, pins.problem)
    return report


def _connected(settings: "PostgresConfig") -> "Postgres":
    try:
        from broker.stores.postgres import Postgres
    except ImportError:
        raise ExeatError("PostgreSQL needs psycopg", "install exeat[fleet]") from None
    return Postgres(settings)


class _Watched(io.RawIOBase):
    def __init__(self, file: BinaryIO, size: int, progress: Progress) -> None:
        self._file, self._size, self._progress = file, size, progress
        self._done = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._file.read(len(buffer))
        buffer[: len(data)] = data
        self._done += len(data)
        self._progress(self._done, self._size)
        return len(data)
