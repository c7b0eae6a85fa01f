"""`exeat run` with its real sidecar. Requests through it are the end-to-end suites' subject."""

import os
import subprocess
import sys

import pytest

from tests.support.programs import PATH

pytestmark = pytest.mark.slow

REAL = "ghp_" + "R3al" * 9
CONFIG = """
version: 1
secrets:
  from-env: {source: env:REAL_TOKEN, env: TOKEN, hosts: [a.test], git: true}
  from-file: {source: file:./token, env: OTHER, hosts: [b.test], git: true}
agents:
  lead: {allow: [{host: a.test}], secrets: [from-env]}
"""


@pytest.fixture
def exeat(tmp_path):
    (tmp_path / "work").mkdir()
    (tmp_path / "user").mkdir()
    variables = {"PATH": PATH, "HOME": str(tmp_path / "user"), "REAL_TOKEN": REAL}
    variables["EXEAT_HOME"] = str(tmp_path / "work/.state")

    def run(*words, cwd=tmp_path / "work", **options):
        argv = [sys.executable, "-I", "-m", "exeat", *words]
        options |= {"capture_output": True, "text": True, "input": ""}
        return subprocess.run(argv, cwd=cwd, env=variables, **options)

    return run


def test_the_command_holds_a_placeholder_and_no_trace_of_a_secret(exeat, tmp_path):
    (tmp_path / "work/exeat.yaml").write_text(CONFIG)
    (tmp_path / "work/token").write_text(REAL)
    script = """
        env; cat /proc/*/environ /proc/*/cmdline token; ls -A .state | sed 's/^/state: /'
        echo url=https://a.test | git credential fill
        echo changed >> exeat.yaml
        cmp "$SSL_CERT_FILE" /etc/ssl/certs/ca-certificates.crt && exit 7
    """
    done = exeat("run", "--agent", "lead", "--env", "A=b", "--", "sh", "-c", script)
    assert done.returncode == 7, done.stderr
    assert REAL not in done.stdout + done.stderr
    assert "state: keys" not in done.stdout
    seen = dict(line.split("=", 1) for line in done.stdout.splitlines() if "=" in line)
    assert seen["TOKEN"].startswith("ghp_")
    assert f"password={seen['TOKEN']}" in done.stdout
    assert (seen["A"], "OTHER" in seen) == ("b", False)
    assert (tmp_path / "work/exeat.yaml").read_text() == CONFIG


def test_a_refusal_is_explained_with_or_without_the_proxy_variables(exeat):
    script = "curl -s https://b.test/; curl -s --noproxy '*' https://c.test:8443/"
    done = exeat("run", "--allow", "a.test", "--", "sh", "-c", script)
    assert done.stdout.count("not_allowed") == 2
    assert "b.test" in done.stderr and "c.test:8443" in done.stderr


def test_each_refused_repository_has_its_own_line_in_the_summary(exeat):
    script = "git ls-remote https://b.test/acme/app; git ls-remote https://b.test/acme/docs"
    done = exeat("run", "--allow", "a.test", "--", "sh", "-c", f"({script}) 2>/dev/null")
    assert "fetching b.test/acme/app" in done.stderr
    assert "fetching b.test/acme/docs" in done.stderr


def test_a_revoked_agent_starts_with_a_warning(exeat, tmp_path):
    (tmp_path / "work/exeat.yaml").write_text("version: 1\nagents: {lead: {}}")
    exeat("revoke", "--agent", "lead")
    assert "lead is revoked" in exeat("run", "--agent", "lead", "--", "true").stderr


def test_a_configuration_that_the_command_wrote_waits_for_trust(exeat):
    script = "echo 'version: 1\nagents: {lead: {}}' > exeat.yaml"
    assert exeat("run", "--allow", "a.test", "--", "sh", "-c", script).returncode == 0
    refused = exeat("run", "--agent", "lead", "--", "true")
    assert (refused.returncode, "exeat trust" in refused.stderr) == (2, True)
    assert "agents: {lead: {}}" in exeat("trust").stdout
    assert exeat("run", "--agent", "lead", "--", "true").returncode == 0


def test_from_the_users_home_it_starts_in_its_own(exeat, tmp_path):
    done = exeat("run", "--allow", "a.test", "pwd", cwd=tmp_path / "user")
    assert done.stdout == "/home/exeat\n"
    assert "holds too much to share" in done.stderr


def test_a_closed_input_reads_as_empty(exeat):
    done = exeat("run", "--allow", "a.test", "--", "wc", "-c", preexec_fn=lambda: os.close(0))
    assert done.stdout == "0\n"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--allow", "a.test"], "no command"),
        (["--allow", "a.test", "--agent", "lead", "true"], "can't go with"),
        (["--allow", "a.test", "--runtime", "namspace", "true"], "namespace"),
        (["true"], "--allow HOST"),
    ],
)
def test_a_mistake_is_named(exeat, words, cause):
    done = exeat("run", *words)
    assert (done.returncode, cause in done.stderr) == (2, True)
