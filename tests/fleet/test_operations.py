"""The procedures of docs/fleet-operations.md, carried out under running sidecars."""

import base64
import json
import os
import re
import shutil
import subprocess
import sys
import urllib.request

import pytest

from exeat.gateway.terms import Issued
from tests.fleet.rig import PATIENCE, Sandbox, loads
from tests.support.gateway import Gateway, Guest
from tests.support.joined import REAL
from tests.support.programs import ROOT, program, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]


def section(heading):
    page = (ROOT / "docs/fleet-operations.md").read_text()
    return page.split(f"\n## {heading}\n")[1].split("\n## ")[0]


def follow(rig, heading):
    """Run a section's commands, in the folder that has the keys."""
    program("pg_dump")
    script, postgres = section(heading).split("```sh")[1].split("```")[0], rig.servers.postgres
    script = re.sub(r"(?<!--owner=)\bexeat$|(?<=dbname=)exeat", "$DATABASE", script, flags=re.M)
    env = rig.fleet.project.env | rig.fleet.environ() | {"DATABASE": rig.servers.database}
    env |= {"PGHOST": str(postgres.folder), "PGPORT": str(postgres.port), "PGUSER": "postgres"}
    script = f'exeat() {{ "{sys.executable}" -m exeat "$@"; }}\n{script}'
    subprocess.run(["sh", "-ec", script], cwd=rig.fleet.folder, env=env, check=True, timeout=120)


def rotate(rig, name):
    def fleets():
        return rig.servers.sql("select body from papers where kind = 'fleet' and id = 'keys'")

    before = fleets()
    rig.exeat("broker keys", "--folder", rig.fleet.keys, "--rotate", name)
    wait_until(lambda: fleets() != before, "the fleet to take the key", PATIENCE)
    rig.await_ready()


def signer(token):
    return json.loads(base64.urlsafe_b64decode(token.split(".")[0] + "=="))["kid"]


@pytest.fixture(scope="module")
def gateway(rig):
    with Gateway(rig.machine()) as gateway:
        yield gateway


def guest_of(rig):
    order = {"agent": "lead", "task": "guest"}
    return Guest(rig.fleet.client().post("/v1/credentials", Issued, order))


def test_the_signing_keys_a_token_and_a_secret_are_rotated_with_no_refusal(rig, workers):
    rig.exeat("audit checkpoint", "--output", before := rig.folder / "before.checkpoint")
    old_issuer = rig.exeat("key show", "--issuer")
    with loads(workers, "/rotating", pause=0.02) as running:
        rotate(rig, "issuer")
        rotate(rig, "journal")
        token = rig.exeat("token new", "hosts", "--rotate").strip()
        assert token != rig.fleet.enrolment("hosts")
        for worker in workers:
            (draft := worker.served.project.folder / "draft").write_text(token)
            os.replace(draft, draft.with_name("token"))
        rig.vault.put("secret/api", token=(value := REAL[:-4] + "Anew"))
        for worker in workers:
            wait_until(
                lambda worker=worker: (
                    worker.ask("/new") == "ok"
                    and rig.api.requests[-1]["Authorization"] == f"Bearer {value}"
                ),
                "the new secret",
            )
        [late] = rig.sidecars("lead", "late")
        assert late.ask("/rotating/late") == "ok"
    assert {answer for load in running for answer in load.answers.values()} == {"ok"}
    assert rig.logged("/rotating", seen := rig.seen("/rotating")) == seen
    assert rig.exeat("key show", "--issuer") != old_issuer
    rig.exeat("audit checkpoint", "--output", after := rig.folder / "after.checkpoint")
    seals = [json.loads(each.read_text().splitlines()[-1])["seal"] for each in (before, after)]
    assert signer(seals[0]) != signer(seals[1])
    rig.exeat("audit verify", "--checkpoint", before)
    assert late.served.stop() == 0


def test_rotating_the_gateways_ca_ends_its_credentials_and_new_ones_work(rig, gateway):
    host, old = f"api.test:{rig.api.port}", guest_of(rig)
    assert old.get(gateway, host).status == 200
    rotate(rig, "gateway-ca")
    new = guest_of(rig)

    def served():
        try:
            return new.get(gateway, host).status == 200
        except (OSError, EOFError):  # its worker still has the old one, or is starting
            return False

    wait_until(served, "the gateway to take the new CA", PATIENCE)
    old.trust = new.trust
    assert old.get(gateway, host).status == 407


def test_each_metric_that_the_page_names_is_served(rig, workers, gateway):
    assert (workers[0].ask("/counted"), workers[0].ask("/denied/x")) == ("ok", "denied_by_rule")
    hosts = rig.fleet.enrolment("hosts")
    writer = rig.fleet.ask("POST", "/v1/sidecar/writers", hosts).json["writer"]
    shipment = {"writer": writer, "part": 1, "offset": 0, "lines": "not a record\n"}
    assert rig.fleet.ask("POST", "/v1/sidecar/journal", hosts, shipment).status == 409
    assert rig.fleet.ask("GET", "/v1/accounts", "a-wrong-token").status == 401
    rig.servers.redis.kill()
    wait_until(lambda: "stores_up 0" in rig.fleet.ask("GET", "/metrics").text, "the alarm")
    rig.servers.redis.start()
    rig.await_ready()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open("http://{}:{}/metrics".format(*workers[0].served.admin), timeout=30) as page:
        served = page.read().decode() + gateway.page("/metrics")[1]
    served += rig.fleet.ask("GET", "/metrics").text
    named = set(re.findall(r"\bexeat_\w+", section("Alerts")))
    assert len(named) > 5
    assert named - set(re.findall(r"^# TYPE (\w+)", served, re.M)) == set()


def test_a_restore_goes_back_to_the_backup_and_older_sidecars_go_on(rig, workers):
    old, forgotten = workers
    with loads(workers, "/early", pause=0.02) as running:
        for load in running:
            load.await_more(20, "ok")
        follow(rig, "Backup")
    [young] = rig.sidecars("lead", "young")
    assert (old.ask("/late/old"), young.ask("/late/young")) == ("ok", "ok")
    wait_until(lambda: rig.account("lead/young")["requests_used"], "its report")
    rig.exeat("revoke", "--agent", "lead", "--task", "two")
    forgotten.until("chain_revoked")
    rig.logged("/late", rig.seen("/late"))
    rig.exeat("audit checkpoint", "--output", later := rig.folder / "later.checkpoint")

    for replica in rig.replicas:
        replica.stop()
    shutil.rmtree(rig.fleet.keys)
    follow(rig, "Restore")
    assert rig.fleet.project.exeat("revoke", "--agent", "racer").returncode == 0
    for replica in rig.replicas:
        replica.start()

    old.until("ok")
    forgotten.until("ok")
    assert [each["agent"] for each in rig.lines("revoke list")] == ["racer"]
    assert "lead/young" not in [each["agent"] for each in rig.lines("budget")]
    assert rig.logged("/late", ["/late/old"]) == ["/late/old"]
    assert rig.logged("/early", seen := rig.seen("/early")) == seen
    rig.exeat("audit verify", "--checkpoint", rig.fleet.folder / "exeat.checkpoint")
    lost = rig.fleet.exeat("audit verify", "--checkpoint", later)
    assert (lost.returncode, "rolled_back" in lost.stdout) == (1, True)

    young.served.wait_for(
        lambda: young.ask("/lost") and "cannot be shipped" in young.served.log, "its rejection"
    )
    assert young.ask("/lost") != "ok"
    young.served.stop()
    spooled = (young.served.project.home / "spool").rglob("*.jsonl")
    assert any(b"/late/young" in each.read_bytes() for each in spooled)
    with young.served.project.serve("lead", "--task", "young") as again:
        assert Sandbox(rig.api, again).ask("/again") == "ok"
