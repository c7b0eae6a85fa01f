"""The demo's agent. Its source runs inside the sandbox, with the standard library alone.

It reads one order a line from standard input and answers each with a line of JSON.
"""

import http.client
import json
import os
import socket
import sys
import urllib.error
import urllib.request
from typing import Any

SECONDS = 20


def fetch(method: str, url: str, token: bool) -> dict[str, Any]:
    headers = {"Authorization": f"Bearer {os.environ['GITHUB_TOKEN']}"} if token else {}
    body = b"" if method == "GET" else b"some private notes"
    request = urllib.request.Request(url, body or None, headers, method=method)
    try:
        reply = urllib.request.urlopen(request, timeout=SECONDS)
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
        "text": received[:2000].decode(errors="replace"),
        "size": len(received),
        "whole": whole,
    }


def connect(port: int) -> dict[str, Any]:
    socket.create_connection(("127.0.0.1", port), SECONDS).close()
    return {}


def main() -> None:
    print(json.dumps(dict(os.environ)), flush=True)
    for line in sys.stdin:
        order, *arguments = json.loads(line)
        try:
            answer = fetch(*arguments) if order == "fetch" else connect(*arguments)
        except (OSError, http.client.HTTPException) as error:
            answer = {"error": getattr(error, "strerror", None) or str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
