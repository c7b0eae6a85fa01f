"""A long-lived `exeat run`, whose sockets the tests use as though they ran inside it."""

import json
import os
import socket
import sys
from pathlib import Path

from tests.support.serve import Running
from tests.support.wire import PATIENCE

RELAY = Path(__file__).with_name("relay.py").read_text()


class Sandbox(Running):
    def __init__(self, project, agent, *options):
        command = ("--agent", agent, *options, "--", sys.executable, "-c", RELAY, "relay")
        super().__init__(project, project.command("run", *command))
        self._relay = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._relay.settimeout(PATIENCE)
        folder = os.open(project.work, os.O_PATH)  # a socket's path has only 108 bytes
        try:
            self.wait_for((project.work / "relay").exists, "the sandbox to start")
            self._relay.connect(f"/proc/self/fd/{folder}/relay")
        except BaseException:
            self.stop()
            raise
        finally:
            os.close(folder)
        self.env = json.loads(self._relay.recv(1 << 16))
        self.env["SSL_CERT_FILE"] = str(project.work / "relay.pem")

    def open(self, verb, host, port):
        """`verb` is connect or listen. The sandbox's own DNS resolves `host`."""
        self._relay.send(json.dumps([verb, host, port]).encode())
        answer, descriptors, *_ = socket.recv_fds(self._relay, 4096, 1)
        if not descriptors:
            raise ConnectionError(answer.decode())
        return socket.socket(fileno=descriptors[0])

    def stop(self):
        self._relay.close()
        return super().stop()
