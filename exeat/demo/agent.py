"""The demo's agent. Its source runs inside the sandbox, with the standard library alone.

It reads one order a line from standard input and answers each with a line of JSON.
"""

import http.client
import json
import os
import socket
import ssl
import sys
import urllib.error
import urllib.request
from functools import cache
from typing import Any

SECONDS = 20
OWN = dict(os.environ)


def fetch(method: str, url: str, token: bool) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}"} if token else {}
    return send(method, url, headers, b"" if method == "GET" else b"some private notes")


def errand(method: str, url: str, key: str, size: int) -> dict[str, Any]:
    """`key` is the variable that holds one, or else the key itself."""
    headers = {"Authorization": f"Bearer {os.environ.get(key, key)}"} if key else {}
    return send(method, url, headers, bytes(size))


def delegate(grant: dict[str, Any]) -> dict[str, Any]:
    """From here on it acts as a new sub-agent."""
    os.environ.update(OWN)
    reply = send("POST", "http://exeat.internal/delegates", {}, json.dumps(grant).encode(), None)
    os.environ.update(json.loads(reply["text"]).get("environment", {}))
    return {"status": reply["status"]}


@cache
def trust() -> ssl.SSLContext:
    return ssl.create_default_context()


def send(
    method: str, url: str, headers: dict[str, str], body: bytes, most: int | None = 2000
) -> dict[str, Any]:
    request = urllib.request.Request(url, body or None, headers, method=method)
    try:
        reply = urllib.request.urlopen(request, timeout=SECONDS, context=trust())
    except urllib.error.HTTPError as refusal:
        reply = refusal
    received, whole = b"", False
    try:
        while chunk := reply.read1(65536):
            received += chunk
        whole = len(received) == int(reply.headers.get("Content-Length", len(received)))
    except (OSError, http.client.HTTPException):
        pass
    return {
        "status": reply.status,
        "code": reply.headers.get("Exeat-Denied", ""),
        "text": received[:most].decode(errors="replace"),
        "size": len(received),
        "whole": whole,
    }


def connect(port: int) -> dict[str, Any]:
    socket.create_connection(("127.0.0.1", port), SECONDS).close()
    return {}


ORDERS: dict[str, Any] = {each.__name__: each for each in (fetch, errand, delegate, connect)}


def main() -> None:
    print(json.dumps(dict(os.environ)), flush=True)
    for line in sys.stdin:
        order, *arguments = json.loads(line)
        try:
            answer = ORDERS[order](*arguments)
        except (OSError, http.client.HTTPException) as error:
            answer = {"error": getattr(error, "strerror", None) or str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
