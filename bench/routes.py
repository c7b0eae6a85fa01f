"""The ways to the origin that exeat is compared with: none, Squid and mitmdump."""

import re
import secrets
from dataclasses import dataclass
from pathlib import Path

from bench.certificates import Authority
from bench.origin import HOST, Origin, new_token
from bench.processes import Process, free_port, listening, output_of, program


@dataclass(frozen=True, slots=True)
class Route:
    """What a client needs in order to take this way."""

    name: str
    proxy: str
    ca_file: Path
    token: str | None
    process: Process | None = None
    slow: bool = False
    """Built on mitmproxy, and so given fewer requests."""

    @property
    def server(self) -> Process:
        assert self.process, f"{self.name} has no process"
        return self.process

    def cpu_seconds(self) -> float:
        return self.process.cpu_seconds() if self.process else 0.0


def direct(origin: Origin) -> Route:
    return Route("no proxy", "", origin.ca_file, origin.token)


# Bumping at the first step is Squid's fastest mode: it caches the leaf and pools upstream
# connections. Its leaves take the key of its CA.
_SQUID = """\
http_port 127.0.0.1:{port} ssl-bump tls-cert={folder}/signer.pem generate-host-certificates=on \
dynamic_cert_mem_cache_size=16MB
sslcrtd_program {helpers}/security_file_certgen
sslcrtd_children 1 startup=1
ssl_bump bump all
tls_outgoing_options cafile={folder}/origin.pem default-ca=off
sslproxy_cert_error deny all

acl origin dstdomain -n {host}
http_access allow origin
http_access deny all
request_header_add Authorization "Bearer {token}" origin

cache deny all
cache_mem 0
read_ahead_gap 256 KB
client_db off
via off
forwarded_for delete
max_filedescriptors 4096
access_log stdio:{folder}/access.log buffer-size=64KB
buffered_logs on

hosts_file {folder}/hosts
visible_hostname {host}
pinger_enable off
netdb_filename none
cache_log {folder}/cache.log
pid_filename none
coredump_dir {folder}
shutdown_lifetime 0 seconds
"""


def squid(folder: Path, origin: Origin) -> Route:
    port, authority = free_port(), Authority("bench squid")
    (folder / "signer.pem").write_bytes(authority.key_and_certificate)
    (folder / "ca.pem").write_bytes(authority.certificate)
    (folder / "origin.pem").write_bytes(origin.ca_file.read_bytes())
    (folder / "hosts").write_text(f"127.0.0.1 {HOST}\n")
    built = re.search(r"--libexecdir=([^']+)", output_of([program("squid"), "-v"]))
    helpers = built[1] if built else "/usr/lib/squid"
    config = folder / "squid.conf"
    config.write_text(
        _SQUID.format(port=port, folder=folder, helpers=helpers, host=HOST, token=origin.token)
    )
    service = f"bench{secrets.token_hex(4)}"  # keeps its shared memory apart from any other Squid's
    command = [program("squid"), "-N", "-d1", "-n", service, "-f", str(config)]
    process = Process(command, folder, lambda: listening(port), unprivileged=True)
    return Route("Squid", f"http://127.0.0.1:{port}", folder / "ca.pem", None, process)


def mitmdump(folder: Path, origin: Origin) -> Route:
    port, placeholder = free_port(), new_token()
    command = [program("mitmdump"), "--quiet", "-s", str(Path(__file__).with_name("swap_addon.py"))]
    for option in (
        "listen_host=127.0.0.1",
        f"listen_port={port}",
        "connect_addr=127.0.0.1",
        f"confdir={folder}",
        f"ssl_verify_upstream_trusted_ca={origin.ca_file}",
        "stream_large_bodies=1m",
    ):
        command += ["--set", option]
    env = {"PLACEHOLDER": placeholder, "TOKEN": origin.token}
    process = Process(command, folder, lambda: listening(port), env)
    ca_file = folder / "mitmproxy-ca-cert.pem"
    return Route("mitmdump", f"http://127.0.0.1:{port}", ca_file, placeholder, process, slow=True)
