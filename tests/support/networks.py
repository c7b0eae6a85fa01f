"""Network namespaces with no way out of the machine, on addresses set aside for documentation."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

from tests.support.programs import program, unavailable

NODE, NODE_V6 = "192.0.2.1", "2001:db8::1"
_OWN = "/proc/thread-self/ns/net"


class Network(ExitStack):
    def __init__(self):
        super().__init__()
        if os.geteuid() != 0:
            unavailable("only root can run a pod's containers as their several users")
        with open(_OWN) as before:
            os.unshare(os.CLONE_NEWNET)
            self._descriptor = os.open(_OWN, os.O_RDONLY)
            os.setns(before)
        self.callback(os.close, self._descriptor)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.ip("link set lo up")

    @contextmanager
    def entered(self):
        """Sockets and processes that this thread makes meanwhile stay inside."""
        with open(_OWN) as before:
            os.setns(self._descriptor)
            try:
                yield
            finally:
                os.setns(before)

    def ip(self, *commands):
        with self.entered():
            script = "\n".join(commands)
            subprocess.run([program("ip"), "-batch", "-"], input=script, text=True, check=True)


class Node(Network):
    """A bridge, to which pods are plugged."""

    def __init__(self):
        super().__init__()
        self._plugged = 128  # lower addresses are Services'
        self.ip(
            "link add name pods address 02:00:00:00:00:01 type bridge",
            f"address add {NODE}/24 dev pods",
            f"address add {NODE_V6}/64 dev pods nodad",
            "link set dev pods up",
        )

    def plug(self, address=None):
        """A pod's network, which has an `address`."""
        pod = Network()
        self._plugged = number = self._plugged + 1
        pod.address, pod.address_v6 = address or f"192.0.2.{number}", f"2001:db8::{number}"
        self.ip(
            f"link add name pod{number} type veth peer name eth0 netns {pod.path}",
            f"link set dev pod{number} master pods up",
            "neighbour flush dev pods",
        )
        pod.callback(self.ip, f"link delete dev pod{number}")
        # By the address, so that whoever takes over a Service's is known to its neighbours.
        hardware = f"02:00:00:00:01:{int(pod.address.rpartition('.')[2]):02x}"
        pod.ip(
            f"link set dev eth0 address {hardware} up",
            f"address add {pod.address}/24 dev eth0",
            f"address add {pod.address_v6}/64 dev eth0 nodad",
            f"route add default via {NODE}",
        )
        return pod
