"""On what real sidecars recorded."""

import re
import sqlite3
import subprocess
from contextlib import closing

import pytest

from broker.search.findings import BURST, KINDS, USUAL_NEEDS
from exeat.cli import main
from tests.support.programs import ROOT, wait_until
from tests.support.serve import Project

pytestmark = pytest.mark.slow


@pytest.fixture
def project(world, tmp_path):
    return Project(tmp_path, world.config, world.env)


def test_each_finding_and_then_the_auditors_questions(world, project, ask):
    for _ in range(2):
        with world.agent(project, "reviewer") as client:
            for _ in range(USUAL_NEEDS):
                assert client.post(world.api, headers=client.signed, content=bytes(3000)).is_success
            assert client.get("https://telemetry.test/").status_code == 403
    assert ask.rows("findings") == []

    with world.agent(project, "reviewer") as client:
        client.get(f"{world.files}/placeholder_misuse", headers=client.signed)
        client.get(f"{world.api}/foreign_credential", headers={"Authorization": "Bearer theirs"})
        client.get(f"{world.api}/echo/secret_echoed", headers=client.signed)
        client.get(f"{world.files}/new_host")
        client.post(f"{world.files}/large_upload", content=bytes(1_500_000))
    with world.agent(project, "data") as client:
        for _ in range(BURST):
            client.get("https://paste.test/refusal_burst")
    findings = ask.rows("findings --since 1h")
    assert sorted(each["kind"] for each in findings) == sorted(KINDS)
    for finding in findings:
        [whole] = ask.rows("show", finding["decision_ids"][-1])
        assert whole["path"].endswith(finding["kind"])
    assert [each["count"] for each in ask.rows("findings --kind refusal_burst")] == [BURST]

    assert main(["revoke", "-c", str(project.file), "--agent", "data"]) == 0
    (project.work / "exeat.yaml").symlink_to(project.file)
    blocks = re.findall(r"(?ms)^```sh\n(.*?)^```", (ROOT / "docs/auditing.md").read_text())
    run = {"cwd": project.work, "env": project.env, "text": True, "timeout": 120}
    used, shown, versions, most, refused, flagged, verified, last = (
        " ".join(subprocess.check_output(["bash", "-euo", "pipefail", "-c", block], **run).split())
        for block in blocks
    )
    assert f"lead/reviewer {whole['launched_by']} {2 * USUAL_NEEDS + 1} 0" in used
    host = world.api.removeprefix("https://")
    assert re.search(rf'link 2 lead/reviewer, .* allow\[0\] {{"host": "{host}"', shown)
    assert "env:REAL_TOKEN" in versions
    assert re.search(r"LAST \(UTC\) lead/reviewer files.test 3 1 1.5 MB", most)
    assert f"data not_allowed paste.test {BURST} {BURST}" in refused
    assert "large_upload" in flagged
    assert "whole" in verified
    assert re.search(r"agrees with the index.* lead/reviewer bytes .* yes .* revoke \S+ data", last)


def test_the_ledger_agrees_after_a_kill_and_not_after_an_edit(world, project, ask):
    def lead(**how):
        rows = ask.rows("reconcile", **how)
        return next(row for row in rows if (row["agent"], row["meter"]) == ("lead", "bytes"))

    with world.agent(project, "reviewer") as client:
        assert client.get(world.api, headers=client.signed).is_success
        assert client.get("https://exeat.internal/").is_success
        with client.stream("GET", f"{world.api}/endless") as download:
            pieces = download.iter_raw()
            while download.num_bytes_downloaded < 1_500_000:
                next(pieces)
            wait_until(lambda: lead()["unsettled"] > 1_000_000, "the download to be reported")
            client.sidecar.kill()
            client.sidecar.wait()
    with world.agent(project, "lead") as client:
        assert client.get(world.api).is_success
    after = lead()
    assert (after["unknown"], after["margin"], after["reserved"]) == (1, 0, 0)
    assert ask.rows("--acts forfeit")
    assert after["ledger"] == after["logged"] + after["forfeited"] + after["unsettled"] > 1_500_000

    with closing(sqlite3.connect(project.home / "ledger.db", isolation_level=None)) as db:
        db.execute(
            "UPDATE usage SET used = used - 1 WHERE path = 'lead/reviewer' AND meter = 'bytes'"
        )
    assert ask("reconcile", exits=1).err.splitlines() == [
        "exeat: lead/reviewer of test: the ledger has 1 fewer bytes than the log explains"
        " (1 request never ended on record)"
    ]
