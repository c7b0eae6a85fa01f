"""A real PostgreSQL on loopback, with TLS. It refuses to run as root, so root runs it as nobody.

with PostgresServer(ca, "db.test") as postgres:
    postgres.sql("create role app login password '...'")
"""

import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

from tests.support.programs import free_port, program, wait_until

ADMIN_PASSWORD = "the-administrators-password"

# Each user is named for the way in which it must log in.
_HBA = """\
local   all  all        trust
hostssl all  cleartext  127.0.0.1/32  password
hostssl all  md5        127.0.0.1/32  md5
hostssl all  trusted    127.0.0.1/32  trust
hostssl all  all        127.0.0.1/32  scram-sha-256
"""


class PostgresServer:
    def __init__(self, ca, name, fsync=False):
        self._fsync = fsync
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        self._identity = ca.issue(name, "127.0.0.1")
        self._user = {"user": "nobody"} if os.geteuid() == 0 else {}
        self._run = {"cwd": self.folder, "env": {"LC_ALL": "C"}, **self._user}
        self._process = None

    def __enter__(self):
        try:
            self._create()
            self.start()
            self.sql(f"alter role postgres password '{ADMIN_PASSWORD}'")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder)

    def kill(self):
        """With no checkpoint, so that the next start is a recovery from a crash."""
        if self._process:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait(30)
            self._process = None

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def sql(self, *statements, database="postgres"):
        where = ("-h", self.folder, "-p", str(self.port), "-U", "postgres", "-d", database)
        commands = [f"--command={each}" for each in statements]
        command = [program("psql"), "-XAt", *where, *commands]
        return subprocess.check_output(command, text=True, timeout=30).strip()

    def _create(self):
        folder, data = self.folder, self.folder / "data"
        for source, name in zip(self._identity, ("server.crt", "server.key"), strict=True):
            Path(shutil.copy(source, folder / name)).chmod(0o600)
        (folder / "hba").write_text(_HBA)
        for path in (folder, *folder.iterdir()) if self._user else ():
            shutil.chown(path, **self._user)
        initdb = [program("initdb"), "--no-sync", "-Upostgres", "-Atrust", "-EUTF8", data]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL, timeout=120, **self._run)

    def start(self):
        """On the same port as before. Does nothing if it runs."""
        if self._process:
            return
        folder, data = self.folder, self.folder / "data"
        settings = {
            "port": self.port,
            "listen_addresses": "127.0.0.1",
            "unix_socket_directories": folder,
            "hba_file": folder / "hba",
            "ssl": "on",
            "ssl_cert_file": folder / "server.crt",
            "ssl_key_file": folder / "server.key",
            "log_connections": "on",
            "fsync": "on" if self._fsync else "off",
        }
        options = [f"--{name}={value}" for name, value in settings.items()]
        with (folder / "log").open("wb") as log:
            command = [program("postgres"), "-D", data, *options]
            self._process = subprocess.Popen(command, stdout=log, stderr=log, **self._run)

        def ready():
            assert self._process.poll() is None, self.log
            return "ready to accept connections" in self.log

        wait_until(ready, "PostgreSQL to start")
