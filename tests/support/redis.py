"""A real Redis, or a Sentinel, on loopback. It keeps nothing on disk unless told to `save`.

with RedisServer() as redis:
    redis.save(); ...; redis.kill(); redis.start()  # back, as it was at the save
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

from redis import Redis, RedisError
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.programs import free_port, program, wait_until

PASSWORD = "the-password-of-redis"


class RedisServer:
    def __init__(self, *settings, ca=None, sentinel=False):
        self.port = free_port()
        self.folder = Path(tempfile.mkdtemp(prefix="redis-"))
        self.url = f"{'rediss' if ca else 'redis'}://127.0.0.1:{self.port}"
        self.process = None
        self._program = "redis-sentinel" if sentinel else "redis-server"
        lines = ["bind 127.0.0.1", f"dir {self.folder}", f"requirepass {PASSWORD}", *settings]
        if not sentinel:
            lines += ['save ""', f"masterauth {PASSWORD}", "repl-diskless-sync-delay 0"]
        if ca:
            certificate, key = ca.issue("redis.test", "127.0.0.1")
            lines += ["port 0", f"tls-port {self.port}", "tls-auth-clients no"]
            lines += [f"tls-cert-file {certificate}", f"tls-key-file {key}"]
            lines += [f"tls-ca-cert-file {ca.file}", "tls-replication yes"]
        else:
            lines += [f"port {self.port}"]
        (self.folder / "conf").write_text("\n".join(lines) + "\n")
        self.client = Redis(
            "127.0.0.1",
            self.port,
            password=PASSWORD,
            socket_timeout=10,
            retry=Retry(NoBackoff(), 1),
            **({"ssl": True, "ssl_ca_certs": str(ca.file)} if ca else {}),
        )

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        self.client.close()
        shutil.rmtree(self.folder)

    def start(self):
        """On the same port as before. Does nothing if it runs."""
        if self.process:
            return
        with (self.folder / "log").open("wb") as log:
            command = [program(self._program), self.folder / "conf"]
            self.process = subprocess.Popen(command, stdout=log, stderr=log)
        wait_until(self._answers, "Redis to start")

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait(30)
            self.process = None

    def save(self):
        self.client.save()

    def flush(self):
        self.client.flushall()
        (self.folder / "dump.rdb").unlink(missing_ok=True)

    def _answers(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.client.ping()
        except RedisError:
            return False
