"""The certificate of the gateway's own listener."""

import ssl
import time
from collections.abc import Sequence

from exeat.config.service import Tls
from exeat.terminal import note
from policies.errors import ExeatError
from sidecar.authority import LEAF_LIFE, LEAF_RENEWAL, Authority

LOOK_SECONDS = 1  # between looks at whether its files have changed


class Certificate:
    """The operator's, read again when it changes, or else a leaf for `hosts` that is renewed."""

    def __init__(self, files: Tls | None, authority: Authority, hosts: Sequence[str]) -> None:
        self._files, self._authority, self._hosts = files, authority, hosts
        self._stamp, self._looked_at = self._new_stamp(), time.monotonic()
        self._context = self._new_context()

    def context(self) -> ssl.SSLContext:
        if (now := time.monotonic()) - self._looked_at >= LOOK_SECONDS:
            before, self._stamp, self._looked_at = self._stamp, self._new_stamp(), now
            try:
                if self._stamp != before:
                    self._context = self._new_context()
            except ExeatError as error:
                note(f"keeping the last good certificate: {error}")
        return self._context

    def _new_stamp(self) -> object:
        if not self._files:
            return self._authority.clock() // (LEAF_LIFE - LEAF_RENEWAL)
        try:
            found = [path.stat() for path in (self._files.cert_file, self._files.key_file)]
        except OSError:
            return None
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]

    def _new_context(self) -> ssl.SSLContext:
        context = (
            _load(self._files) if self._files else self._authority.server_context(*self._hosts)
        )
        context.set_alpn_protocols(["http/1.1"])
        return context


def _load(files: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    try:
        context.load_cert_chain(files.cert_file, files.key_file, password="")  # never a prompt
    except OSError as error:
        raise ExeatError(
            f"can't use {files.cert_file} with {files.key_file}: {error.strerror}",
            "gateway.tls needs a PEM certificate and its key, with no password",
        ) from None
    return context
