"""A sandbox must not write the configuration that governs a later run.

Before a sandbox starts, its writable folders are recorded with the time, and the time of its end
follows. The kernel stamps each change to a file with a ctime that no program can set. So a file
that differs from what was last accepted, and whose stamp falls within such a run, may be a
sandbox's work, and waits for `exeat trust`. One that was edited between runs is the user's own.
"""

import fcntl
import hashlib
import json
import os
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from exeat.config.model import DEFAULT_FILE, Config
from exeat.links import route, within
from policies.disk import Disk
from policies.errors import ExeatError

VERSION = 1
MAX_RUNS = 32  # for each folder; older ones are merged into one long run
MANY_FOLDERS = 256  # past this, those that no longer exist are forgotten
MAX_FILES = 10_000  # that one configuration may name

_DISTRUSTED = "distrusted"  # in place of a digest
_CLOCK_REALTIME_COARSE = 5  # the clock of file stamps, up to a tick behind the ordinary one
_SECOND = 10**9


@dataclass
class _Run:
    """A time, in nanoseconds, during which a sandbox could write a folder."""

    id: str
    started: int
    ended: int | None = None


@dataclass
class _Record:
    runs: dict[str, list[_Run]] = field(default_factory=dict)  # by folder
    accepted: dict[str, str] = field(default_factory=dict)  # a digest for each path


def require_trusted(
    config: Config, home: Path, named: Path | None = None
) -> dict[Path, str] | None:
    """Raise unless the configuration, and the files that it names, are the user's own.

    Returns the digest of each file that was vetted, or None if there is no configuration file.
    """
    if config.path is None:
        return None
    digests = fingerprints(config, named)
    with _record(home) as record:
        doubted = _doubted(record, digests)
        record.accepted |= dict.fromkeys(map(str, doubted), _DISTRUSTED)
        if not doubted:
            record.accepted |= {str(path): digest for path, digest in digests.items()}
    if doubted:
        option = (
            ""
            if (named or config.path) == DEFAULT_FILE.absolute()
            else f" -c {named or config.path}"
        )
        raise ExeatError(
            f"{doubted[0]} appeared or changed while a sandbox could write there",
            f"read it, then run `exeat trust{option}`",
        )
    return digests


def guarded_disk(home: Path, vetted: dict[Path, str] | None = None) -> Disk:
    """For loading policy: it reads only what was `vetted`, and runs no sandbox's `opa`."""

    def exposed(path: Path) -> bool:
        return any(within(step, folder) for folder in once_writable(home) for step in route(path))

    return Disk(vetted, exposed)


def doubted(digests: dict[Path, str], home: Path) -> list[Path]:
    """Those of the files that a sandbox may have written."""
    with _record(home) as record:
        return _doubted(record, digests)


def accept(digests: dict[Path, str], home: Path) -> None:
    with _record(home) as record:
        record.accepted |= {str(path): digest for path, digest in digests.items()}


def once_writable(home: Path) -> list[Path]:
    """The folders that some sandbox has been able to write."""
    with _record(home) as record:
        return [Path(name) for name in record.runs]


def governing_paths(config: Config) -> list[Path]:
    """The files and folders that decide what a sandbox may do."""
    proxy = config.upstream.proxy
    paths = [config.path, *config.policy.paths, config.upstream.ca_file, proxy and proxy.ca_file]
    paths += [config.broker.ca_file if config.broker else None]
    paths += [path for issuer in config.issuers.values() for path in issuer.files]
    return [path.absolute() for path in paths if path]


def fingerprints(config: Config, named: Path | None = None) -> dict[Path, str]:
    """A digest of each governing file, and of each folder's list: a deleted rule is a change.

    `named` is the path as the user wrote it, which may pass through links that a sandbox made.
    """
    digests: dict[Path, str] = {}
    folders: set[str] = set()
    ahead = governing_paths(config)
    while ahead:
        if len(digests) > MAX_FILES:
            raise ExeatError(
                f"{config.path} names more than {MAX_FILES} files",
                "give the Rego a folder of its own",
            )
        path, content = ahead.pop(0), b""
        if path.is_dir() and (folder := os.path.realpath(path)) not in folders:
            folders.add(folder)
            entries = sorted(filter(_is_policy, path.iterdir()))
            content = b"\0".join(map(os.fsencode, entries))
            ahead += entries
        elif path.is_file():
            content = path.read_bytes()
        digests[path] = hashlib.sha256(content).hexdigest()
    for path in filter(None, (config.path, named)):
        # What was parsed, which need not be what the file holds by now.
        digests[path.absolute()] = config.digest
    return digests


@contextmanager
def sandbox_may_write(folders: Iterable[Path], home: Path) -> Iterator[None]:
    """Enter before a sandbox's first process starts, and leave once its last has gone."""
    names, run_id = [str(folder) for folder in folders], uuid.uuid4().hex
    lock_path = _folder(home) / f"{run_id}.running"
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel lets go of it however this process ends
        with _record(home) as record:
            _forget_deleted(record)
            for name in names:
                run = _Run(run_id, time.clock_gettime_ns(_CLOCK_REALTIME_COARSE))
                record.runs[name] = [*_merge_oldest(record.runs.get(name, [])), run]
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)
            # If this fails, the next reader ends the run, as it does for a killed launcher.
            with suppress(OSError), _record(home):
                pass


def _is_policy(path: Path) -> bool:
    suffixes = (".rego", ".json", ".yaml", ".yml", ".wasm", ".gz")
    return path.name != ".git" and (path.name.endswith(suffixes) or path.is_dir())


def _doubted(record: _Record, digests: dict[Path, str]) -> list[Path]:
    return [
        path
        for path, digest in digests.items()
        if (known := record.accepted.get(str(path))) != digest
        and (
            known == _DISTRUSTED
            or any(_could_be_work_of(runs, Path(name), path) for name, runs in record.runs.items())
        )
    ]


def _could_be_work_of(runs: list[_Run], folder: Path, path: Path) -> bool:
    steps = route(path)
    # Renaming a folder or making a link changes what a path means, and leaves the file's stamp.
    reachable = [
        step for step in steps if within(step, folder) and (step != folder or step == steps[-1])
    ]
    stamps = [stamp for step in reachable if (stamp := _stamp(step))]
    if not stamps or not (written := _stamp(steps[-1])):
        return False
    touched = max(stamps)
    # Some file systems keep whole seconds, or even ones.
    touched += 0 if touched % _SECOND else 2 * _SECOND
    return any(
        run.started <= touched and (run.ended is None or written <= run.ended) for run in runs
    )


def _stamp(path: Path) -> int | None:
    try:
        return path.lstat().st_ctime_ns
    except OSError:
        return None


def _forget_deleted(record: _Record) -> None:
    if len(record.runs) > MANY_FOLDERS:
        record.runs = {name: runs for name, runs in record.runs.items() if os.path.lexists(name)}
        record.accepted = {name: d for name, d in record.accepted.items() if os.path.lexists(name)}


def _merge_oldest(runs: list[_Run]) -> list[_Run]:
    ended = [run for run in runs if run.ended]
    if len(ended) < MAX_RUNS:
        return runs
    first, second = ended[:2]
    first.ended = max(first.ended or 0, second.ended or 0)
    return [run for run in runs if run is not second]


def _end_finished_runs(record: _Record, home: Path) -> None:
    for name, runs in record.runs.items():
        for run in runs:
            if run.ended is None and not _is_running(run, home):
                run.ended = time.time_ns()
                _distrust_changes(record, run, Path(name))


def _distrust_changes(record: _Record, run: _Run, folder: Path) -> None:
    """Remember what the run changed, or the user's next edit would cover its stamp."""
    known = (path for path in map(Path, record.accepted) if within(path, folder))
    for path in {folder / DEFAULT_FILE, *known}:
        with suppress(OSError):
            if (
                path.is_file()
                and _could_be_work_of([run], folder, path)
                and _digest(path) != record.accepted.get(str(path))
            ):
                record.accepted[str(path)] = _DISTRUSTED


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        # A sandbox can leave a sparse file that would take hours to read.
        return hashlib.sha256(file.read(2**26)).hexdigest()


def _is_running(run: _Run, home: Path) -> bool:
    path = _folder(home) / f"{run.id}.running"
    try:
        with path.open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    path.unlink(missing_ok=True)
    return False


def _folder(home: Path) -> Path:
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    (home / "trust").mkdir(mode=0o700, exist_ok=True)
    return home / "trust"


@contextmanager
def _record(home: Path) -> Iterator[_Record]:
    """The record, locked against other processes, and saved if it changes."""
    path = _folder(home) / "record.json"
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        before = path.read_bytes() if path.exists() else _encode(_Record())
        record = _decode(before, path)
        _end_finished_runs(record, home)
        yield record
        if (after := _encode(record)) != before:
            with path.with_suffix(".new").open("wb") as file:
                file.write(after)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)


def _encode(record: _Record) -> bytes:
    return json.dumps({"version": VERSION, **vars(record)}, default=vars).encode()


def _decode(content: bytes, path: Path) -> _Record:
    try:
        data = json.loads(content)
        if data["version"] > VERSION:
            raise ExeatError(f"{path} was written by a newer exeat", "upgrade exeat")
        runs = {name: [_Run(**run) for run in runs] for name, runs in data["runs"].items()}
        return _Record(runs, dict(data["accepted"]))
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ExeatError(
            f"{path} is damaged",
            "delete it, and read your configurations: it recorded which a sandbox could write",
        ) from None
