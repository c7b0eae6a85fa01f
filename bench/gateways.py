"""The two gateways under test, each run as a user runs it, and the servers behind them."""

import hashlib
import json
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.certificates import Authority
from bench.chain import AGENTS, configuration
from bench.lab import USUAL, Lab
from bench.origin import HOST, new_token
from bench.processes import ROOT, Process, free_port, listening, program
from broker.stores.config import StoresConfig
from broker.stores.opening import Stores, open_stores
from exeat.config import load
from exeat.gateway.registry import Registry
from exeat.gateway.terms import Issued, Order
from exeat.office.client import BrokerClient
from exeat.service.keys import make_missing


@dataclass(frozen=True, slots=True)
class Served:
    name: str
    port: int
    servers: Mapping[str, Process]
    stores: Stores
    order: Callable[[Order], Issued]

    @property
    def gateway(self) -> Process:
        return self.servers["gateway"]

    def issue(self, task: str) -> Issued:
        return self.order(Order(agent=AGENTS[-1], task=task))

    def records(self) -> int:
        """Those that are stored and signed."""
        return sum(entry.records for entry in self.stores.archive.segments())


def embedded(lab: Lab, stack: ExitStack, workers: int) -> Served:
    folder = lab.folder()
    port, gateway = _gateway(stack, folder, _configuration(lab), workers)
    home, config = folder / "state", load(folder / "exeat.yaml")
    stores = stack.enter_context(open_stores(StoresConfig(), home))
    registry = Registry(stores, home, (home / "keys/gateway-ca.pem").read_bytes)

    def order(order: Order) -> Issued:
        return registry.issue(order, config, by="bench")

    return Served("embedded", port, {"gateway": gateway}, stores, order)


def joined(lab: Lab, stack: ExitStack, workers: int) -> Served:
    folder, port, admin = lab.folder(), free_port(), secrets.token_urlsafe(32)
    section, stores = _stores(lab, stack)
    authority, ca_file = Authority("bench broker"), folder / "ca.pem"
    ca_file.write_bytes(authority.certificate)
    (folder / "server.pem").write_bytes(authority.issue(HOST))
    make_missing(folder / "keys")
    config = _configuration(lab) | {
        "stores": section,
        "identities": [{"tokens": "gateway", "agents": "*", "gateway": True}],
        "service": {
            "listen": f"127.0.0.1:{port}",
            "tls": {"cert_file": "server.pem", "key_file": "server.pem"},
            "keys": "keys",
            "admin_token_sha256": hashlib.sha256(admin.encode()).hexdigest(),
        },
    }
    broker = _exeat(stack, folder, config, "broker of", "broker")
    client = BrokerClient(f"https://{HOST}:{port}", admin, ca_file)
    enrolment = {"name": "gateway", "enrolment": True, "teams": ["*"]}
    (folder / "token").write_text(client.post("/v1/tokens", dict, enrolment)["token"])
    link = {"url": client.url, "token": f"file:{folder}/token", "ca_file": str(ca_file)}
    port, gateway = _gateway(stack, lab.folder(), {"version": 1, "broker": link}, workers)
    opened = stack.enter_context(
        open_stores(StoresConfig.model_validate(section), folder / "state")
    )

    def order(order: Order) -> Issued:
        return client.post("/v1/credentials", Issued, order)

    return Served("remote", port, {"gateway": gateway, "broker": broker, **stores}, opened, order)


def _configuration(lab: Lab) -> dict[str, Any]:
    config, folder = configuration(lab.origin, USUAL), lab.folder()
    for number, (name, secret) in enumerate(config["secrets"].items()):
        (folder / name).write_text(new_token() if number else lab.origin.token)
        secret["source"] = f"file:{folder / name}"
    config["agents"][AGENTS[-1]]["task_budget"] = {"bytes": "10GB"}
    return config


def _gateway(
    stack: ExitStack, folder: Path, config: dict[str, Any], workers: int
) -> tuple[int, Process]:
    port = free_port()
    options = ("--listen", f"127.0.0.1:{port}", "--workers", str(workers), "--drain", "1s")
    return port, _exeat(stack, folder, config, "is serving", "serve", "--gateway", *options)


def _exeat(stack: ExitStack, folder: Path, config: object, ready: str, *words: str) -> Process:
    (folder / "exeat.yaml").write_text(json.dumps(config, indent=1))
    env = {"PYTHONPATH": str(ROOT), "EXEAT_HOME": str(folder / "state")}
    process = Process([sys.executable, "-m", "exeat", *words], folder, _says(folder, ready), env)
    stack.callback(process.stop)
    return process


def _stores(lab: Lab, stack: ExitStack) -> tuple[dict[str, str], dict[str, Process]]:
    """PostgreSQL has its default settings, so it syncs each commit to the disk."""
    port = free_port()
    command = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    redis = Process(command, lab.folder(), lambda: listening(port))
    stack.callback(redis.stop)
    section = {"redis": f"redis://127.0.0.1:{port}"}

    folder, port = lab.folder(), free_port()
    script = '"$1" -A trust -U exeat -E UTF8 -N data && exec "$2" -D data -k "" -h 127.0.0.1 -p $3'
    command = ["sh", "-c", script, "sh", program("initdb"), program("postgres"), str(port)]
    postgres = Process(command, folder, _says(folder, "ready to accept"), unprivileged=True)
    stack.callback(postgres.stop)
    section["postgres"] = f"postgresql://exeat@127.0.0.1:{port}/postgres"
    return section, {"Redis": redis, "PostgreSQL": postgres}


def _says(folder: Path, text: str) -> Callable[[], bool]:
    return lambda: text in (folder / "output.log").read_text(errors="replace")
