"""A real kube-apiserver and etcd, in a network namespace of their own, and the chart in them.

with Cluster() as cluster:
    cluster.install({"config": {...}})
    with cluster.run(cluster.create(pod("reviewer"))) as running:
        running.shell("curl https://api.test/")
"""

import base64
import http.client
import json
import secrets
import select
import shutil
import socket
import ssl
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from tests.support.ca import Ca
from tests.support.kubelet import RunningPod
from tests.support.networks import NODE, Node
from tests.support.programs import PATH, ROOT, program, wait_until
from tests.support.serve import EXEAT
from tests.support.upstream import Upstream

CHART = ROOT / "charts/exeat"
BROKER = "exeat-broker.exeat.svc.cluster.local"
RBAC = "rbac.authorization.k8s.io/v1"
KUBELET = ("system:node:test", "system:nodes")  # a user and a group


class Refused(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def pod(agent="reviewer", annotations=None, container=None, **spec):
    """The least that a user would write."""
    annotations = ({"exeat.dev/agent": agent} if agent else {}) | (annotations or {})
    containers = [{"name": "agent", "image": "python:3.13-slim", **(container or {})}]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": f"pod-{secrets.token_hex(4)}", "annotations": annotations},
        "spec": {"containers": containers, **spec},
    }


class Cluster(ExitStack):
    """Pods go in the governed namespace `agents`, and the chart in `exeat`."""

    def __init__(self):
        super().__init__()
        self.components = {}
        try:
            self.node = self.enter_context(Node())
            self.folder = Path(tempfile.mkdtemp(prefix="exeat-cluster-"))
            self.callback(shutil.rmtree, self.folder)
            self.ca = Ca(self.folder / "ca")
            self._admin = secrets.token_hex(16)
            self._start_servers()
            self.bind("system:node", "Group", KUBELET[1], None)
            self.namespace("exeat", {"pod-security.kubernetes.io/enforce": "restricted"})
            self.namespace("agents", {"exeat.dev/governed": "true"})
        except BaseException:
            self.close()
            raise

    # The API.

    def call(self, method, path, body=None, kind="application/json", user=None):
        context = self.ca.client_context()
        connection = http.client.HTTPSConnection("127.0.0.1", 443, timeout=60, context=context)
        headers = {"Authorization": f"Bearer {self._admin}", "Content-Type": kind}
        if user:
            headers["Impersonate-User"], headers["Impersonate-Group"] = user
        with self.node.entered(), closing(connection):
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            text = reply.read().decode()
        answer = json.loads(text) if text.startswith("{") else {"message": text}
        if reply.status >= 300:
            raise Refused(reply.status, answer["message"])
        return answer

    def get(self, resource, name="", namespace="agents", group="api/v1"):
        return self.call("GET", f"/{group}/namespaces/{namespace}/{resource}/{name}".rstrip("/"))

    def create(self, manifest, namespace="agents", dry=False):
        version, kind = manifest["apiVersion"], manifest["kind"].lower()
        group = f"apis/{version}" if "/" in version else "api/v1"
        plural = f"{kind[:-1]}ies" if kind.endswith("y") else kind + "e" * kind.endswith("s") + "s"
        where = f"namespaces/{namespace}/" if namespace else ""
        options = "fieldValidation=Strict" + "&dryRun=All" * dry
        return self.call("POST", f"/{group}/{where}{plural}?{options}", manifest)

    def patch(self, pod, change, below=""):
        path = "/api/v1/namespaces/{namespace}/pods/{name}".format_map(pod["metadata"]) + below
        return self.call("PATCH", path, change, "application/strategic-merge-patch+json")

    def add(self, kind, name, namespace="agents", version="v1", **fields):
        manifest = {"apiVersion": version, "kind": kind, "metadata": {"name": name}}
        return self.create(manifest | fields, namespace)

    def bind(self, role, kind, name, namespace="agents"):
        """Give a ClusterRole to a subject, in one namespace or in all."""
        binding = "RoleBinding" if namespace else "ClusterRoleBinding"
        subjects, role = [{"kind": kind, "name": name}], {"kind": "ClusterRole", "name": role}
        self.add(binding, secrets.token_hex(4), namespace, RBAC, roleRef=role, subjects=subjects)

    def namespace(self, name, labels):
        """With what the controller manager would put in it."""
        self.add("Namespace", name, None, metadata={"name": name, "labels": labels})
        self.add("ServiceAccount", "default", name)
        self.add("ConfigMap", "kube-root-ca.crt", name, data={"ca.crt": self.ca.file.read_text()})

    def token(self, pod, audience=None, user=KUBELET):
        metadata, account = pod["metadata"], pod["spec"]["serviceAccountName"]
        bound = {"kind": "Pod", "name": metadata["name"], "uid": metadata["uid"]}
        spec = {"audiences": [audience] if audience else [], "boundObjectRef": bound}
        path = f"/api/v1/namespaces/{metadata['namespace']}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": spec}, user=user)["status"]["token"]

    def services(self):
        found = self.get("services", namespace="exeat")["items"]
        addresses = {each["metadata"]["name"]: each["spec"]["clusterIP"] for each in found}
        return {f"{name}.exeat.svc.cluster.local": ip for name, ip in addresses.items()}

    def secret(self, name):
        data = self.get("secrets", name, "exeat")["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    # Programs.

    def tool(self, *words, stdin="", variables=None, fails=False):
        """What helm, kubectl or exeat prints, on the node."""
        argv = [*EXEAT, *words[1:]] if words[0] == "exeat" else [program(words[0]), *words[1:]]
        own = {"PATH": PATH, "PYTHONPATH": str(ROOT), "HOME": str(self.folder)}
        own["KUBECONFIG"] = str(self.folder / "kubeconfig")
        with self.node.entered():
            done = subprocess.run(
                list(map(str, argv)),
                env=own | (variables or {}),
                cwd=self.folder,
                input=stdin,
                capture_output=True,
                text=True,
                timeout=120,
            )
        assert bool(done.returncode) == fails, done.stdout + done.stderr
        return done.stdout + done.stderr if fails else done.stdout

    def helm(self, verb, values):
        words = ("helm", verb, "exeat", CHART, "--namespace", "exeat", "--values", "-")
        return self.tool(*words, stdin=json.dumps(values))

    def install(self, values, components=("broker", "webhook")):
        self.notes = self.helm("install", values)
        self.deploy(*components)
        if "webhook" in components:
            wait_until(self._refuses_a_bare_pod, "the API server to take up the webhook")

    def deploy(self, *components):
        """One pod of each Deployment, at its Service's address."""
        for name in components:
            template = self.get("deployments", f"exeat-{name}", "exeat", "apis/apps/v1")
            template = template["spec"]["template"]
            template["metadata"]["generateName"] = f"exeat-{name}-"
            stored = self.create({"apiVersion": "v1", "kind": "Pod", **template}, "exeat")
            address = self.services()[f"exeat-{name}.exeat.svc.cluster.local"]
            running = self.components[name] = self.enter_context(RunningPod(self, stored, address))
            for container in running.spec["containers"]:
                running.start(container["name"])
        for running in map(self.components.get, components):
            for container in running.spec["containers"]:
                running.await_probe(container["name"], "readinessProbe")

    def run(self, stored):
        return RunningPod(self, stored)

    def site(self, host):
        """An `Upstream` on the node. Its certificate is from `ca`."""
        with self.node.entered():
            return self.enter_context(Upstream(self.ca.server_context(host), NODE))

    def ask_broker(self, method, path, token, body=None):
        """The status, and the JSON."""
        context = ssl.create_default_context(cadata=self.secret("exeat-broker-tls")["ca.crt"])
        connection = http.client.HTTPConnection(self.services()[BROKER], 8443, timeout=30)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        with self.node.entered(), closing(connection):
            connection.connect()
            connection.sock = context.wrap_socket(connection.sock, server_hostname=BROKER)
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, json.loads(reply.read() or "null")

    @contextmanager
    def forwarded(self, port, address, listen="127.0.0.1"):
        """The node's `port` leads to the same one at `address`."""

        def carry(wire):
            with self.node.entered():
                onward = socket.create_connection((address, port), 30)
            with onward:
                other = {wire.sock: onward, onward: wire.sock}
                while ready := select.select(list(other), [], [])[0]:
                    if not (piece := ready[0].recv(65536)):
                        return
                    other[ready[0]].sendall(piece)

        with self.node.entered():
            listener = Upstream(None, listen, port)
        with listener:
            listener.converse = carry
            yield

    @property
    def broker_home(self):
        return self.components["broker"].folder / "state/home"

    def _refuses_a_bare_pod(self):
        try:
            self.create(pod(None), dry=True)
        except Refused as refusal:
            return "exeat.dev/agent" in str(refusal)
        return False

    def _start_servers(self):
        certificate, key = self.ca.issue("127.0.0.1", NODE)
        verifier, signer = self.ca.issue("accounts")
        (tokens := self.folder / "tokens").write_text(f"{self._admin},ops,ops,system:masters\n")
        self._spawn(
            "etcd",
            *(f"--data-dir={self.folder}/etcd", "--unsafe-no-fsync"),
            *(f"--{it}-client-urls=http://127.0.0.1:2379" for it in ("listen", "advertise")),
            "--listen-peer-urls=http://127.0.0.1:2380",
            *("--heartbeat-interval=10", "--election-timeout=100"),  # it has only itself to elect
        )
        server = self._spawn(
            "kube-apiserver",
            *("--etcd-servers=http://127.0.0.1:2379", f"--cert-dir={self.folder}/certificates"),
            *("--secure-port=443", f"--advertise-address={NODE}", "--allow-privileged"),
            *(f"--tls-cert-file={certificate}", f"--tls-private-key-file={key}"),
            *(f"--token-auth-file={tokens}", "--authorization-mode=RBAC"),
            *("--watch-cache=false", "--enable-priority-and-fairness=false"),
            "--service-cluster-ip-range=192.0.2.0/25",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={verifier}",
            f"--service-account-signing-key-file={signer}",
        )

        def ready():
            assert server.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
            with suppress(OSError, Refused):
                return self.call("GET", "/readyz")

        wait_until(ready, "kube-apiserver", 120)
        place = {"server": "https://127.0.0.1:443", "certificate-authority": str(self.ca.file)}
        kubeconfig = {
            "clusters": [{"name": "test", "cluster": place}],
            "users": [{"name": "ops", "user": {"token": self._admin}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "ops"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").touch(0o600)
        (self.folder / "kubeconfig").write_text(json.dumps(kubeconfig))

    def _spawn(self, name, *options):
        argv = [program("setpriv"), "--pdeathsig", "KILL", program(name), *options]
        with (self.folder / f"{name}.log").open("wb") as log, self.node.entered():
            process = subprocess.Popen(argv, env={"GOGC": "400"}, stdout=log, stderr=log)
        self.callback(process.wait)
        self.callback(process.kill)
        return process
