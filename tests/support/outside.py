"""Listeners on the host that no sandbox should reach, and the shell commands that try."""

import os
import random
import select
import socket
from contextlib import ExitStack

QUERY = r"\x12\x34\1\0\0\1\0\0\0\0\0\0\4leak\4test\0\0\1\0\1"


class Outside(ExitStack):
    def __init__(self, shared, elsewhere):
        """`shared` is a folder that the sandbox sees, and `elsewhere` one that it doesn't."""
        super().__init__()
        self._listeners, self.attempts = {}, {}
        host = "127.{}.{}.{}".format(*(random.randint(1, 254) for _ in range(3)))
        curl = "curl -s -m 1 --noproxy '*'"
        self.port = self._listen("tcp", socket.AF_INET, ("127.0.0.1", 0))[1]
        self.attempts["tcp"] = f"{curl} http://127.0.0.1:{self.port}/"
        for name, port in (("udp", 0), ("dns", 53 if os.geteuid() == 0 else 0)):
            _, port = self._listen(name, socket.AF_INET, (host, port), socket.SOCK_DGRAM)
            self.attempts[name] = f"printf '{QUERY}' > /dev/udp/{host}/{port}"
        for name, folder in (("shared socket", shared), ("other socket", elsewhere)):
            path = self._listen(name, socket.AF_UNIX, str(folder / "outside.sock"))
            self.callback(os.unlink, path)
            self.attempts[name] = f"{curl} --unix-socket {path} http://outside.test/"
        name = f"exeat-test-{os.urandom(8).hex()}"
        self._listen("abstract socket", socket.AF_UNIX, f"\0{name}")
        self.attempts["abstract socket"] = f"{curl} --abstract-unix-socket {name} http://a.test/"

    def reached(self):
        ready = select.select(self._listeners.values(), [], [], 0)[0]
        return {name for name, listener in self._listeners.items() if listener in ready}

    def _listen(self, name, family, address, kind=socket.SOCK_STREAM):
        listener = self._listeners[name] = self.enter_context(socket.socket(family, kind))
        listener.bind(address)
        if family == socket.AF_UNIX and address[0] != "\0":
            os.chmod(address, 0o777)
        if kind == socket.SOCK_STREAM:
            listener.listen()
        return listener.getsockname()
