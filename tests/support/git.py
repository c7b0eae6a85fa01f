"""A real `git http-backend` behind TLS and Basic authentication.

with GitServer(tmp_path, ca.server_context("git.test"), token="ghp_...") as forge:
    forge.create("acme/app", {"README.md": "hello"})
    ...  # git clone https://git.test:{forge.port}/acme/app
    assert "refs/heads/agent/x" in forge.refs("acme/app")
"""

import base64
import os
import subprocess
import tempfile
from pathlib import Path

from tests.support.programs import PATH, program
from tests.support.upstream import Upstream, reply
from tests.support.wire import Message

_AUTHOR = {"NAME": "Forge", "EMAIL": "forge@git.test"}


class GitServer(Upstream):
    """Any user name goes with `token` as the password. With no token, all are let in."""

    def __init__(self, folder, tls, token=None):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.token = token
        self._git = program("git")
        self._environ = {
            "PATH": PATH,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_CONFIG_GLOBAL": os.devnull,
            **{f"GIT_{who}_{k}": v for who in ("AUTHOR", "COMMITTER") for k, v in _AUTHOR.items()},
        }
        super().__init__(tls)

    def reset(self):
        super().reset()
        self.answer = self.backend

    def create(self, name, files):
        """A repository whose `main` holds these files. It is served with or without `.git`."""
        bare = self.folder / f"{name}.git"
        bare.mkdir(parents=True)
        self.git(name, "init", "--bare", "--initial-branch=main")
        with tempfile.TemporaryDirectory() as tree:
            for path, content in files.items():
                Path(tree, path).write_bytes(
                    content.encode() if isinstance(content, str) else content
                )
            self.git(name, "--work-tree", tree, "add", "--all")
            self.git(name, "--work-tree", tree, "commit", "--message", "Begin")

    def git(self, name, *words):
        """The output of a git command in one of the repositories."""
        command = [self._git, "--git-dir", self.folder / f"{name}.git", *words]
        done = subprocess.run(command, env=self._environ, capture_output=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout.decode().strip()

    def refs(self, name):
        lines = self.git(name, "for-each-ref", "--format=%(refname) %(objectname)").splitlines()
        return dict(line.split() for line in lines)

    def backend(self, request, _wire):
        """CGI, as in RFC 3875."""
        if self.token and password_of(request) != self.token:
            return reply(status=401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        path, _, query = request.target.partition("?")
        variables = {
            "GIT_PROJECT_ROOT": str(self.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "REMOTE_USER": "agent",  # which enables pushing
            "REQUEST_METHOD": request.method,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_LENGTH": str(len(request.body)),
            "CONTENT_TYPE": request["Content-Type"] or "",
            "HTTP_CONTENT_ENCODING": request["Content-Encoding"] or "",
            "HTTP_GIT_PROTOCOL": request["Git-Protocol"] or "",
        }
        output = subprocess.run(
            [self._git, "http-backend"],
            env=self._environ | variables,
            input=request.body,
            capture_output=True,
            timeout=60,
        ).stdout
        fields, end, body = output.partition(b"\r\n\r\n")
        headers = dict(Message(b"CGI\r\n" + fields + end).headers)
        return reply(body, int(headers.pop("Status", "200")[:3]), headers)


def password_of(request):
    """The password in a request's Basic credentials, or None."""
    scheme, _, credentials = (request["Authorization"] or "").partition(" ")
    if scheme != "Basic":
        return None
    return base64.b64decode(credentials).decode().partition(":")[2]
