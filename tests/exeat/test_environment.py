import os
import ssl
import subprocess

import pytest

from exeat.environment import client_environment, git_environment, write_trust_files
from policies.errors import ExeatError
from sidecar.authority import Authority
from tests.support.programs import program
from tokenizer.config import SecretConfig

COUNT_ROOTS = """
import javax.net.ssl.*;
public class Roots {
    public static void main(String[] args) throws Exception {
        var factory = TrustManagerFactory.getInstance("PKIX");
        factory.init((java.security.KeyStore) null);
        var manager = (X509TrustManager) factory.getTrustManagers()[0];
        System.out.println(manager.getAcceptedIssuers().length);
        var proxies = java.net.ProxySelector.getDefault();
        System.out.println(proxies.select(new java.net.URI("https://a.test")));
        System.out.println(proxies.select(new java.net.URI("http://localhost")));
    }
}
"""


@pytest.fixture
def ca_pem(tmp_path):
    return Authority.open(tmp_path / "keys").certificate_pem


def secret(hosts, git=True):
    return SecretConfig.model_validate({"source": "env:A", "env": "B", "hosts": hosts, "git": git})


def test_the_bundle_holds_certificates_and_no_key(tmp_path, ca_pem):
    other = Authority.open(tmp_path / "other").certificate_pem
    (tmp_path / "extra.pem").write_bytes(other + b"-----BEGIN PRIVATE KEY-----\nAAAA\n")
    bundle = write_trust_files(tmp_path / "out", ca_pem, tmp_path / "extra.pem").bundle
    assert bundle.read_bytes().startswith(ca_pem + other)
    assert b"PRIVATE" not in bundle.read_bytes()
    assert ssl.create_default_context(cafile=bundle).cert_store_stats()["x509"] > 50


def test_the_files_are_written_again_only_when_a_root_changes(tmp_path, ca_pem):
    def store(pem):
        return write_trust_files(tmp_path / "out", pem, None).java_store.stat().st_ino

    first = store(ca_pem)
    assert store(ca_pem) == first
    assert store(Authority.open(tmp_path / "other").certificate_pem) != first


def test_a_missing_ca_file_is_named(tmp_path, ca_pem):
    with pytest.raises(ExeatError, match=r"gone\.pem"):
        write_trust_files(tmp_path, ca_pem, tmp_path / "gone.pem")


@pytest.mark.slow
def test_java_loads_every_root_and_uses_the_proxy(tmp_path, ca_pem):
    files = write_trust_files(tmp_path / "a folder", ca_pem, None)
    (tmp_path / "Roots.java").write_text(COUNT_ROOTS)
    variables = client_environment("http://127.0.0.1:15001", files)
    argv = [program("java"), tmp_path / "Roots.java"]
    count, remote, local = subprocess.check_output(argv, env=variables, text=True).splitlines()
    assert int(count) == files.bundle.read_text().count("BEGIN")
    assert "127.0.0.1" in remote and "15001" in remote
    assert local == "[DIRECT]"


def test_git_offers_the_placeholder_to_its_own_host_and_port(tmp_path, monkeypatch):
    (tmp_path / ".gitconfig").write_text("[user]\nname = Lead Agent\nemail = lead@a.test\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    secrets = {"a": secret(["a.test", "b.test:8443"]), "c": secret(["c.test"], git=False)}
    variables = git_environment(secrets, lambda name: f"stand+in/{name}")
    variables |= {"PATH": os.defpath, "GIT_TERMINAL_PROMPT": "0", "GIT_CONFIG_NOSYSTEM": "1"}

    def git(*words, text=""):
        argv = [program("git"), *words]
        return subprocess.run(
            argv, env=variables, input=text, capture_output=True, text=True
        ).stdout

    def is_offered(url):
        return "password=stand+in/a\n" in git("credential", "fill", text=f"url={url}/x.git\n")

    assert is_offered("https://a.test") and is_offered("https://b.test:8443")
    assert not any(map(is_offered, ["https://b.test", "http://a.test", "https://c.test"]))
    assert git("ls-remote", "--get-url", "git@a.test:x/y.git") == "https://a.test/x/y.git\n"
    assert git("ls-remote", "--get-url", "ssh://git@b.test/y") == "https://b.test:8443/y\n"
    assert git("var", "GIT_AUTHOR_IDENT").startswith("Lead Agent <lead@a.test>")
    assert git_environment({"c": secrets["c"]}, str) == {}
