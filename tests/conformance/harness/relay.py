"""Runs inside a sandbox, and hands out sockets that it opens there with no thought of a proxy."""

import json
import os
import shutil
import socket
import sys

name = sys.argv[1]
shutil.copyfile(os.environ["SSL_CERT_FILE"], f"{name}.pem")
with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
    listener.bind(f"{name}.draft")
    listener.listen()
    os.rename(f"{name}.draft", name)
    tests = listener.accept()[0]

tests.send(json.dumps(dict(os.environ)).encode())
while order := tests.recv(4096):
    verb, host, port = json.loads(order)
    try:
        open_socket = socket.create_server if verb == "listen" else socket.create_connection
        with open_socket((host, port)) as opened:
            socket.send_fds(tests, [b"opened"], [opened.fileno()])
    except (OSError, ValueError) as error:
        tests.send(repr(error).encode())
