"""The real `opa`: as a compiler, and as a server on loopback."""

import socket
import subprocess
from contextlib import suppress

from policies.compiler import compile_rego
from policies.disk import Disk
from tests.support.programs import free_port, program, wait_until


class Tools(Disk):
    def opa(self):
        return program("opa")


def compiled(folder, rules):
    folder.mkdir(exist_ok=True)
    (folder / "org.rego").write_text(f"package exeat.org\n{rules}\n")
    return compile_rego([folder], None, Tools())


class OpaServer:
    def __init__(self, *options):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.start(*options)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()

    def start(self, *options):
        command = [program("opa"), "run", "--server", "--skip-version-check", "--log-level=error"]
        self.process = subprocess.Popen([*command, f"--addr=127.0.0.1:{self.port}", *options])
        wait_until(self._listens, "OPA to listen")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _listens(self):
        assert self.process.poll() is None, "OPA did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False
