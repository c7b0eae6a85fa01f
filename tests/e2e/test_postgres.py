"""Real psql in a sandbox, a real PostgreSQL that checks each login, and a real Vault."""

import re
import socket
from pathlib import Path

import pytest

from tests.support.postgres import ADMIN_PASSWORD, PostgresServer
from tests.support.programs import program, wait_until
from tests.support.serve import Project
from tests.support.upstream import Upstream
from tests.support.vault import VaultServer
from tests.support.wire import Wire, head

pytestmark = pytest.mark.slow

PASSWORD = "real-password-4f1c9a7e"
WEAKER = {"cleartext": "a cleartext password", "md5": "MD5", "trusted": "no password"}

# `step NAME COMMAND...` prints what the command said, under its name.
PRELUDE = """
step() { echo "<<$1>>"; shift; timeout 60 "$@" 2>&1; }
export PGHOST=db.test PGDATABASE=postgres
"""


@pytest.fixture(scope="module")
def postgres(ca):
    with PostgresServer(ca, "db.test") as server:
        server.sql(
            *(f"create role {user} login password '{PASSWORD}'" for user in ("app", "cleartext")),
            "create role trusted login",
            "set password_encryption = md5",
            f"create role md5 login password '{PASSWORD}'",
            f"create table notes as select '{PASSWORD}' as note",
            "grant select on notes to public",
        )
        yield server


def project_for(folder, ca, secrets, env):
    hosts = {secret["hosts"] for secret in secrets.values()}
    allow = [{"host": host, "protocol": "tcp", "addresses": ["127.0.0.1/32"]} for host in hosts]
    names = ("db.test", "impostor.test", "plain.test", "other.test")
    config = {
        "secrets": {name: {"kind": "postgres", **keys} for name, keys in secrets.items()},
        "agents": {"lead": {"allow": allow, "secrets": list(secrets)}},
        "upstream": {"ca_file": ca.file, "hosts": dict.fromkeys(names, "127.0.0.1")},
    }
    return Project(folder, config, env)


def in_sandbox(project, postgres, script):
    """What each step printed."""
    psql = Path(program("psql"))
    script = f"PATH={psql.parent}:$PATH; export PGPORT={postgres.port}{PRELUDE}{script}"
    mount = () if psql.is_relative_to("/usr") else ("--mount", psql.parents[1])
    ran = project.exeat("run", *mount, "--", "sh", "-c", script)
    _, *parts = re.split(r"<<(.*)>>\n", ran.stdout)
    assert parts, ran.stderr
    return dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True)) | {"log": ran.stderr}


def everything_kept(project):
    return b"".join(path.read_bytes() for path in project.folder.rglob("*") if path.is_file())


@pytest.fixture(scope="module")
def plain():
    """A server with no TLS."""
    with Upstream() as server:
        server.converse = lambda wire: (wire.read(8), wire.send(b"N"), wire.read_to_end())
        yield server


@pytest.fixture(scope="module")
def project(tmp_path_factory, ca, postgres, plain):
    def login(user, env, host=f"db.test:{postgres.port}", source="env:REAL"):
        return {"source": source, "user": user, "env": env, "hosts": host}

    secrets = {
        "app": login("app", "PGPASSWORD"),
        "stale": login("app", "STALE", source="env:OLD"),
        "impostor": login("app", "IMPOSTOR", f"impostor.test:{postgres.port}"),
        "plain": login("app", "PLAIN", f"plain.test:{plain.port}"),
        **{user: login(user, user.upper()) for user in WEAKER},
    }
    env = {"REAL": PASSWORD, "OLD": "an-old-password"}
    return project_for(tmp_path_factory.mktemp("project"), ca, secrets, env)


@pytest.fixture(scope="module")
def served(project):
    with project.serve("lead") as served:
        yield served


@pytest.fixture(scope="module")
def said(project, postgres, plain):
    script = f"""
    who="select current_user, ssl from pg_stat_ssl where pid = pg_backend_pid()"
    for mode in disable allow prefer require verify-ca verify-full; do
        step $mode psql -XAt "sslmode=$mode" -c "$who"
    done
    step other-user psql -XAt -U postgres -c "$who"
    step echo psql -XAt -c "select note from notes" -c "select 'next'"
    step large sh -c "psql -XAt -c \\"select repeat('x', 3000000) || note from notes\\" | tail -c30"
    step no-database psql -XAt -d nowhere -c "$who"
    step wrong env PGPASSWORD=guess psql -XAt -c "$who"
    step refused psql -XAt -h other.test -c "$who"
    step misused env PGPASSWORD=$IMPOSTOR psql -XAt -c "$who"
    step stale env PGPASSWORD=$STALE psql -XAt -c "$who"
    step impostor env PGPASSWORD=$IMPOSTOR psql -XAt -h impostor.test -c "$who"
    step plain env PGPASSWORD=$PLAIN psql -XAt -h plain.test -p {plain.port} -c "$who"
    step cleartext env PGPASSWORD=$CLEARTEXT psql -XAt -c "$who"
    step md5 env PGPASSWORD=$MD5 psql -XAt -c "$who"
    step trusted env PGPASSWORD=$TRUSTED psql -XAt -c "$who"
    echo "<<cancel>>"
    psql -XAt -c "select pg_sleep(50)" 2>&1 & sleeper=$!
    asleep="select 1 from pg_stat_activity where wait_event = 'PgSleep'"
    for _ in $(seq 100); do [ "$(psql -XAt -c "$asleep")" = 1 ] && break; done
    kill -INT $sleeper; wait $sleeper
    step environment env
    """
    return in_sandbox(project, postgres, script)


@pytest.mark.parametrize(
    "mode", ["disable", "allow", "prefer", "require", "verify-ca", "verify-full", "other-user"]
)
def test_psql_is_logged_in_as_the_configured_user_over_tls(said, mode):
    assert said[mode] == "app|t"


def test_an_echo_is_masked_and_the_conversation_goes_on(said, project):
    assert said["echo"] == "*" * len(PASSWORD) + "\nnext"
    assert said["large"].endswith("x" + "*" * len(PASSWORD))
    assert project.rows(scrubbed=True)


def test_sessions_are_metered_and_recorded(said, project):
    largest = max(project.rows(decision="allow"), key=lambda row: row.bytes_received or 0)
    assert 3_000_000 < largest.bytes_received < 3_010_000
    assert largest.bytes_sent > 200
    assert "app" in str(largest.secrets)


def test_a_query_can_be_cancelled(said):
    assert "canceling statement due to user request" in said["cancel"]


@pytest.mark.parametrize(
    ("step", "words"),
    [
        ("no-database", 'FATAL:  database "nowhere" does not exist'),
        ("wrong", "FATAL:  exeat: that is not this agent's password for db.test"),
        ("refused", "protocol: tcp"),
        ("misused", "secret impostor is not for db.test"),
        ("stale", "refused the sidecar's login, with SQLSTATE '28P01'"),
        ("impostor", "is not trusted"),
        ("plain", "does not offer TLS"),
        *((user, f"the server asks for {what}") for user, what in WEAKER.items()),
    ],
)
def test_psql_shows_why_it_was_refused(said, step, words):
    assert words in said[step]


@pytest.mark.parametrize(
    ("packet", "words"),
    [
        (bytes.fromhex("00000010 04d2162e 00000001 00000002"), b"no open session"),
        (bytes.fromhex("00000008 00020000"), b"not version 3"),
        (bytes.fromhex("0000000c 00030000") + b"user", b"not pairs"),
        (bytes.fromhex("7fffffff 00030000"), b"4 to 10000 bytes"),
    ],
    ids=["cancel", "version", "parameters", "size"],
)
def test_a_bad_first_packet_never_reaches_the_server(served, postgres, packet, words):
    before = postgres.log.count("connection received")
    with Wire(socket.create_connection(served.proxy, 30)) as wire:
        wire.send(head(f"CONNECT db.test:{postgres.port} HTTP/1.1", {}))
        assert wire.read_head().status == 200
        wire.send(packet)
        assert wire.read(1) == b"E" and words in wire.read_to_end()
    assert postgres.log.count("connection received") == before


def test_a_server_with_no_tls_is_told_nothing(said, plain):
    assert {len(wire.received) for wire in plain.connections} == {8}


def test_the_password_is_nowhere(said, project):
    assert "PGPASSWORD=" in said["environment"]
    assert PASSWORD not in str(said)
    assert PASSWORD.encode() not in everything_kept(project)


def test_vault_makes_a_user_for_the_sandbox_and_drops_it_after(tmp_path, ca, postgres):
    url = f"postgresql://postgres:{ADMIN_PASSWORD}@127.0.0.1:{postgres.port}/postgres"
    create = """create role "{{name}}" login password '{{password}}';
        insert into made values ('{{name}}', '{{password}}');
        grant pg_read_all_data to "{{name}}";"""
    postgres.sql("create table made (name text, password text)")
    with VaultServer(tmp_path / "vault") as vault:
        vault.call("POST", "sys/mounts/database", {"type": "database"})
        engine = {"plugin_name": "postgresql-database-plugin", "allowed_roles": "reader"}
        vault.call("POST", "database/config/db", engine | {"connection_url": url})
        vault.call(
            "POST", "database/roles/reader", {"db_name": "db", "creation_statements": create}
        )
        secret = {
            "source": "vault-lease:database/creds/reader",
            "hosts": f"db.test:{postgres.port}",
        }
        project = project_for(tmp_path / "project", ca, {"db": secret}, vault.environ)
        script = """
        step me psql -XAt -c "select * from made where name = current_user"
        step environment env
        """
        said = in_sandbox(project, postgres, script)
        name, password = postgres.sql("select * from made").split("|")
        assert said["me"] == "*" * len(name) + "|" + "*" * len(password)
        assert f'identity="{name}" method=scram-sha-256' in postgres.log
        assert password not in str(said)
        assert password.encode() not in everything_kept(project)
        exists = f"select 1 from pg_roles where rolname = '{name}'"
        wait_until(lambda: not postgres.sql(exists), "the lease to be revoked")
