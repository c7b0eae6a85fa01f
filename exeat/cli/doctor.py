"""Check that this machine and the configuration are ready, and say how to mend what is not.

It reads each secret to see that it can, and prints no value. It exits 1 if anything fails.
"""

import argparse
import asyncio
import os
import shutil
import ssl
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

from broker.home import private_folder
from exeat.config import Config
from exeat.config.joining import BrokerLink
from exeat.config.model import DEFAULT_FILE
from exeat.fleet.link import own_config
from exeat.home import state_home
from exeat.office.client import BrokerClient
from exeat.office.logins import client_for
from exeat.office.secrets import lone_store
from exeat.office.terms import Me
from exeat.runtimes.registry import DEFAULT_RUNTIME, find_runtime, runtime_names
from exeat.terminal import Style, counted, paint, printable
from exeat.trust import doubted, fingerprints, guarded_disk
from policies.disk import authorization
from policies.errors import ExeatError
from policies.policy import Policy
from policies.units import format_size
from tokenizer.placeholders import Placeholders
from tokenizer.store import SecretStore

EXAMPLES = """\
  exeat doctor
  exeat doctor -c deploy/exeat.yaml
"""
LOW_DISK = 100_000_000

type Grade = Literal["ok", "warn", "FAIL"]
_STYLES: dict[Grade, Style] = {"ok": "green", "warn": "yellow", "FAIL": "red"}


class Finding(NamedTuple):
    grade: Grade
    subject: str
    text: str
    fix: str = ""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """`-c`, which the commands share, is the only option."""


def run(args: argparse.Namespace) -> int:
    failures = 0
    for grade, subject, text, fix in _findings(args.config):
        failures += grade == "FAIL"
        first, *rest = map(printable, (f"{text}\nfix: {fix}" if fix else text).split("\n"))
        print(f"{paint(f'{grade:<4}', _STYLES[grade])}  {subject:<18}  {first}", flush=True)
        for line in rest:
            print(f"{'':<26}{line.strip()}")
    print(f"\n{counted(failures, 'problem')} to fix." if failures else "\nReady.")
    return 1 if failures else 0


def _findings(named: Path | None) -> Iterator[Finding]:
    for name in runtime_names():
        yield from _runtime(name)
    state = _attempt("state", _state)
    yield state

    if not (named or os.path.lexists(DEFAULT_FILE) or os.environ.get("EXEAT_BROKER")):
        fix = "write one with `exeat init`; `exeat run --allow HOST` needs none"
        yield Finding("warn", "configuration", f"there is no {DEFAULT_FILE} here", fix)
        return
    try:
        config = own_config(named)
    except ExeatError as error:
        yield Finding("FAIL", "configuration", error.reason, error.hint)
        return
    has = f"{counted(len(config.agents), 'agent')} and {counted(len(config.secrets), 'secret')}"
    has = f"joins {config.broker.url}" if config.broker else f"project {config.project}, with {has}"
    yield Finding("ok", "configuration", f"{config.path or 'the environment'}: {has}")
    for warning in config.warnings:
        yield Finding("warn", "configuration", warning)

    if state.grade != "FAIL":
        trusted = _attempt("trust", lambda: _trust(config))
        yield trusted
        if trusted.grade == "FAIL":
            return  # a sandbox may have chosen which files and Vault paths it names
    if link := config.broker:  # the policy and the secrets are then the broker's
        yield _attempt("broker", lambda: _broker(link))
        return
    yield _attempt("policy", lambda: _policy(config))
    proxy = config.upstream.proxy
    for path in filter(None, (config.upstream.ca_file, proxy.ca_file if proxy else None)):
        yield _certificates(path)
    yield from asyncio.run(_secrets(config))


def _runtime(name: str) -> list[Finding]:
    """Only the default must work. The others are there to be chosen."""
    subject = f"runtime {name}"
    try:
        runtime = find_runtime(name)
        problems = runtime.problems()
    except ExeatError as error:
        problems = [error]
    if problems:
        grade: Grade = "FAIL" if name == DEFAULT_RUNTIME else "warn"
        return [Finding(grade, subject, problem.reason, problem.hint) for problem in problems]
    if runtime.isolation is None:
        return [Finding("ok", subject, "enforces nothing, so it is used only when named")]
    level = f"with isolation level {runtime.isolation}"
    if getattr(runtime, "is_tried_out", False):
        return [Finding("ok", subject, f"works, {level}")]
    return [Finding("ok", subject, f"is installed, {level}, but was not started")]


def _attempt(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding("ok", subject, check())
    except ExeatError as error:
        return Finding("FAIL", subject, error.reason, error.hint)
    except OSError as error:
        return Finding("FAIL", subject, str(error))


def _state() -> str:
    home = private_folder(state_home())
    try:
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        reason = f"can't write in {home}: {error.strerror}"
        raise ExeatError(reason, "set EXEAT_HOME to a folder that you own") from None
    free = shutil.disk_usage(home).free
    if free < LOW_DISK:
        raise ExeatError(
            f"{home} has only {format_size(free)} free",
            "make room: a request that can't be recorded is refused",
        )
    return f"{home} is private and writable, with {format_size(free)} free"


def _trust(config: Config) -> str:
    if paths := doubted(fingerprints(config, config.named), state_home()):
        raise ExeatError(
            f"{paths[0]} appeared or changed while a sandbox could write there",
            "read it, run `exeat trust`, and run this again for the remaining checks",
        )
    return "no sandbox has changed the configuration"


def _broker(link: BrokerLink) -> str:
    """With the token that a sidecar would show."""
    client = client_for(link.url, link=link)
    if link.token:
        token = authorization(link.token)["Authorization"].removeprefix("Bearer ")
        client = BrokerClient(link.url, token, client.ca_file)
    client.get("/readyz", bytes)
    me = client.get("/v1/me", Me)
    if not me.runs:
        hint = "name it under `identities:` in the broker's configuration, or use a launcher's"
        raise ExeatError(f"{me.name} may run as no agent", hint)
    return f"is ready, for {me.project}; {me.name} may run as {', '.join(me.runs)}"


def _policy(config: Config) -> str:
    # With no cache, so that a missing opa shows now and not at the next edit.
    revision = Policy.load(config.policy, None, guarded_disk(state_home())).revision
    what = "the built-in Rego and your team's load" if config.policy.rego else "the built-in loads"
    return f"{what}, as revision {revision}"


def _certificates(path: Path) -> Finding:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        return Finding("FAIL", "ca_file", f"{path}: {cause}", "name a file of PEM certificates")
    return Finding("ok", "ca_file", str(path))


async def _secrets(config: Config) -> list[Finding]:
    with closing(lone_store(config, state_home())) as store:
        return await asyncio.gather(*(_secret(store, name) for name in config.secrets))


async def _secret(store: SecretStore, name: str) -> Finding:
    subject, path = f"secret {name}", store.configs[name].source_file
    if store.configs[name].is_scoped:
        return Finding("ok", subject, "differs for each agent; `exeat secrets check` reads it")
    try:
        if outages := await Placeholders(store).issue([name]):
            return Finding("FAIL", subject, outages[0], "check VAULT_ADDR and `vault status`")
    except ExeatError as error:
        return Finding("FAIL", subject, error.reason, error.hint)
    if path and path.stat().st_mode & stat.S_IROTH:
        return Finding("warn", subject, f"anyone may read {path}", f"chmod 600 {path}")
    return Finding("ok", subject, f"resolves from {store.configs[name].shown_source}")
