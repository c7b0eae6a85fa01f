"""A real Squid on loopback, as a corporate proxy that only tunnels and wants a password."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from tests.support.programs import free_port, program, wait_until

CONFIG = """\
visible_hostname proxy.test
http_port 127.0.0.1:{port}
https_port 127.0.0.1:{tls_port} tls-cert={folder}/proxy.crt tls-key={folder}/proxy.key
auth_param basic program /bin/sh {folder}/check-login
auth_param basic children 1
acl staff proxy_auth REQUIRED
acl tunnel method CONNECT
acl ours dstdomain -n 127.0.0.1 {names}
http_access deny !staff
http_access allow tunnel ours
http_access deny all
hosts_file {folder}/hosts
dns_nameservers 127.0.0.1
logformat brief %un %rm %ru %>Hs
access_log stdio:{folder}/access.log brief
cache_log {folder}/cache.log
cache deny all
cache_mem 0
pid_filename none
pinger_enable off
max_filedescriptors 1024
"""


class Squid:
    """It admits only `names`, each of which is in its hosts file, so it asks no DNS server."""

    def __init__(self, ca, login, names):
        squid = program("squid")
        self.port, self.tls_port = free_port(), free_port()
        self.folder = folder = Path(tempfile.mkdtemp(prefix="squid-"))
        for source, name in zip(ca.issue("proxy.test"), ("proxy.crt", "proxy.key"), strict=True):
            shutil.copyfile(source, folder / name)
        (folder / "hosts").write_text("".join(f"127.0.0.1 {name}\n" for name in names))
        check = f'[ "$user:$password" = "{login}" ] && echo OK || echo ERR'
        (folder / "check-login").write_text(f"while read -r user password; do {check}; done")
        settings = {"port": self.port, "tls_port": self.tls_port, "names": " ".join(names)}
        (folder / "squid.conf").write_text(CONFIG.format(folder=folder, **settings))
        user = "nobody" if os.getuid() == 0 else None  # or it would pick a user for itself
        for path in (folder, *folder.iterdir()) if user else ():
            shutil.chown(path, user)
        self._process = subprocess.Popen(
            [squid, "-N", "-n", f"test{secrets.token_hex(4)}", "-f", folder / "squid.conf"],
            stdin=subprocess.DEVNULL,
            cwd=folder,
            user=user,
        )
        try:
            wait_until(self._is_ready, "Squid to start")
        except BaseException:
            self.stop()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    @property
    def log(self):
        """A line for each tunnel that has ended: user, method, target and status."""
        return (self.folder / "access.log").read_text().splitlines()

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # with no wait for clients
        try:
            self._process.wait(30)
        finally:
            self._process.kill()
            shutil.rmtree(self.folder)

    def _is_ready(self):
        assert self._process.poll() is None, "Squid has stopped"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.tls_port)):
            return True
