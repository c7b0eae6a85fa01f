"""Process 1 of a container. It waits for the keeper to finish the sandbox around it."""

import importlib
import os
import signal
import socket
import sys
from typing import NoReturn

from exeat.runtimes.container import SOCKET
from exeat.runtimes.namespace import privileges
from exeat.runtimes.namespace.channel import Channel
from exeat.runtimes.namespace.command import KILLED, given_environment
from exeat.runtimes.namespace.init import supervise


def main() -> NoReturn:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # with no handler, the command can't send it
    for name in sys.argv[2:]:  # while they are in sight
        importlib.import_module(name)
    keeper = Channel(socket.socket(socket.AF_UNIX))
    keeper.connection.connect(SOCKET)
    image = {name: value for name, value in given_environment().items() if value}
    try:
        orders, (launcher, *pipes) = keeper.receive()
        command = orders["command"]
        command["environment"] = {"PATH": os.defpath, **image, **command["environment"]}
        privileges.drop_privileges(orders["sockets"], orders["user"])
        os.chdir(command["folder"])
        os.umask(orders["umask"])
        channel = Channel(socket.socket(fileno=launcher))
        os._exit(supervise(channel, command, pipes, [keeper.fileno()]))
    except (EOFError, ConnectionError):
        os._exit(KILLED)
