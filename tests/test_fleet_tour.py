"""`make fleet`, the tour's commands as written, and what can be known of Compose with no engine."""

import json
import os
import re
import signal
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.programs import PATH, ROOT, program, wait_until

REAL = "The API got the real token."


def test_the_compose_file_is_sound():
    command = [program("docker-compose"), "-f", ROOT / "compose.yaml", "config", "--format", "json"]
    services = json.loads(subprocess.check_output(command, timeout=60))["services"]
    ports = [port for service in services.values() for port in service.get("ports", ())]
    assert len(ports) == 4 and all(port["host_ip"] == "127.0.0.1" for port in ports)
    for name, service in services.items():
        assert "." not in service.get("image", "").partition(":")[0], name
        for variable in service.get("environment", {}):
            assert variable.endswith("_FILE") or not re.search("TOKEN|PASSWORD", variable)
        mounted = [volume["target"] for volume in service["volumes"]]
        named = [
            service.get(key) for key in ("command", "entrypoint", "environment", "healthcheck")
        ]
        text = json.dumps(named)
        for file in re.findall(r"/etc/exeat/(\w+\.yaml)", text):
            text += (ROOT / "deploy" / file).read_text()
        for folder in re.findall(r"/run/exeat/\w+|/etc/exeat", text):
            assert folder in mounted, name
    assert not set(services["gateway"]["networks"]) & set(services["vault"]["networks"])


def vault_status(fleet, address, method, path):
    token = {"X-Vault-Token": (fleet / "broker/vault.token").read_text()}
    request = urllib.request.Request(f"{address}/v1/{path}", None, token, method=method)
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=10) as reply:
            return reply.status
    except urllib.error.HTTPError as error:
        with error:
            return error.code


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_make_fleet_and_the_tour(tmp_path):
    for name in ("vault", "redis-server", "postgres", "curl"):
        program(name)
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/fleet-tour.md").read_text(), re.S)
    output = tmp_path / "output"
    with tempfile.TemporaryDirectory(prefix="tour-") as scratch, output.open("w") as file:
        os.chmod(scratch, 0o755)
        make = subprocess.Popen(
            [program("make"), "--old-file", ".tools/fleet-installed", "fleet"],
            cwd=ROOT,
            env={"PATH": PATH, "TMPDIR": scratch},
            stdout=file,
            stderr=file,
            start_new_session=True,
        )

        def welcome():
            assert make.poll() is None, output.read_text()
            return re.search(
                r"^  (\. (\S+)/desk/env\n)(.*)\n\ndocs/", output.read_text(), re.M | re.S
            )

        def shell(commands):
            done = subprocess.run(
                ["sh", "-ec", enter + commands],
                cwd=tmp_path / "work",
                env={"PATH": os.defpath, "HOME": str(tmp_path)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=200,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        try:
            (tmp_path / "work").mkdir()
            enter, folder, first_steps = wait_until(welcome, "the fleet", 300).groups()
            token = Path(folder, "sample/api.token").read_text()
            assert REAL in shell(first_steps)
            _, sandbox, refused, gateway, books, revoked = map(shell, blocks)
            assert REAL in sandbox and token not in sandbox
            assert "code" in json.loads(refused)
            assert REAL in gateway
            assert "builder" in books and "DELETE" in books and "builder" in revoked
            wait_until(lambda: "vm-7" in shell("exeat audit"), "the gateway's record", 60)
            fleet, vault = Path(folder), re.search(r"Vault +(http\S+),", output.read_text())[1]
            assert vault_status(fleet, vault, "GET", "secret/data/agents/sample") == 200
            assert vault_status(fleet, vault, "DELETE", "secret/data/agents/sample") == 403
            assert vault_status(fleet, vault, "GET", "secret/data/other") == 403
            told = output.read_text() + (fleet / "config/broker.yaml").read_text()
            ports = set(re.findall(r"127\.0\.0\.1:(\d+)", told))
        finally:
            with suppress(ProcessLookupError):
                os.killpg(make.pid, signal.SIGINT)  # as Ctrl-C does
            make.wait(120)
        assert not os.listdir(scratch)
    listening = Path("/proc/net/tcp").read_text()
    assert len(ports) >= 5
    assert not [port for port in ports if f":{int(port):04X} 00000000:0000 0A" in listening]
