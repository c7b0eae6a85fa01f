"""A stand-in for the kubelet, after Kubernetes' documentation of pods.

It runs a stored pod's own commands, with its variables, volumes, users and capabilities, in the
order and behind the probes that the pod asks for. Every image is this machine's /usr and Python.
It applies no seccomp profile, resource limit, RuntimeClass or NetworkPolicy.
"""

import base64
import http.client
import json
import os
import re
import shutil
import signal
import ssl
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from tests.support.networks import NODE
from tests.support.programs import PATH, ROOT, program, wait_until

_IMAGE = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib64", "/etc/ssl/certs", "/etc/alternatives"),
    *("/etc/protocols", "/etc/services", str(ROOT), sys.prefix, sys.base_prefix),
)


class Container:
    def __init__(self, process, pid, log):
        self.process, self.pid, self._log = process, pid, log

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def stop(self, number=signal.SIGTERM):
        """Returns the exit code."""
        if self.process.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)
        return self.process.wait(40)


class RunningPod(ExitStack):
    """With its init containers run and its sidecars ready. The others wait for `start`."""

    def __init__(self, cluster, pod, address=None):
        super().__init__()
        self.cluster, self.pod, self.spec = cluster, pod, pod["spec"]
        self.name, self.namespace = pod["metadata"]["name"], pod["metadata"]["namespace"]
        self.folder = Path(tempfile.mkdtemp(dir=cluster.folder, prefix="pod-"))
        self.containers = {}
        try:
            self.network = self.enter_context(cluster.node.plug(address))
            self._write_resolver()
            for volume in self.spec.get("volumes", ()):
                self._fill(volume)
            for each in self.spec.get("initContainers", ()):
                container = self.start(each["name"])
                if each.get("restartPolicy") == "Always":
                    self.await_probe(each["name"], "startupProbe")
                else:
                    assert container.process.wait(60) == 0, container.log
        except BaseException:
            self.close()
            raise

    def start(self, name, command=None, **streams):
        log = self.folder / f"{name}-{os.urandom(4).hex()}.log"
        argv, variables = self._command(self._named(name), command)
        reading, writing = os.pipe()
        with log.open("wb") as file, self.network.entered():
            process = subprocess.Popen(
                [program("bwrap"), "--info-fd", str(writing), *argv],
                env=variables,
                pass_fds=[writing],
                text=True,
                **{"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file} | streams,
            )
        os.close(writing)
        with open(reading) as info:
            pid = json.loads(info.read() or '{"child-pid": null}')["child-pid"]
        assert pid, log.read_text()
        container = self.containers[name] = Container(process, pid, log)
        self.callback(container.stop, signal.SIGKILL)
        return container

    def shell(self, script):
        """What a script prints, in place of the first container's command."""
        container = self.start(self.spec["containers"][0]["name"], ["bash", "-c", script])
        container.process.wait(60)
        return container.log.strip()

    def await_probe(self, name, kind):
        described, container = self._named(name), self.containers[name]
        probe = described[kind]["httpGet"]
        ports = {each.get("name"): each["containerPort"] for each in described.get("ports", ())}

        def passes():
            assert container.process.poll() is None, container.log
            port = ports.get(probe["port"], probe["port"])
            return self.get(port, probe["path"], probe["scheme"]) == 200

        wait_until(passes, f"the {kind} of {name}", 90)

    def get(self, port, path, scheme="HTTP"):
        """The status that the node gets, if any."""
        connection = http.client.HTTPConnection(self.network.address, port, timeout=3)
        with self.cluster.node.entered(), closing(connection), suppress(OSError):
            connection.connect()
            if scheme == "HTTPS":  # the kubelet verifies nothing either
                connection.sock = ssl._create_unverified_context().wrap_socket(connection.sock)
            connection.request("GET", path)
            return connection.getresponse().status
        return None

    def sync(self, pod):
        """Show the pod's new metadata in its volumes."""
        self.pod = pod
        for volume in self.spec["volumes"]:
            if "projected" in volume:
                self._fill(volume)

    def _named(self, name):
        everyone = (*self.spec.get("initContainers", ()), *self.spec["containers"])
        return next(each for each in everyone if each["name"] == name)

    def _write_resolver(self):
        options = {"ndots": "5"}
        options |= {
            o["name"]: o["value"] for o in self.spec.get("dnsConfig", {}).get("options", ())
        }
        (self.folder / "resolv.conf").write_text(
            f"nameserver {NODE}\n"
            f"search {self.namespace}.svc.cluster.local svc.cluster.local cluster.local\n"
            f"options {' '.join(map(':'.join, options.items()))}\n"
        )
        # In place of the cluster's DNS.
        lines = (f"{address} {name}\n" for name, address in self.cluster.services().items())
        (self.folder / "hosts").write_text("".join(("127.0.0.1 localhost\n", *lines)))

    def _fill(self, volume):
        folder = self.folder / volume["name"]
        folder.mkdir(exist_ok=True)
        kind = next(key for key in volume if key != "name")
        if kind in ("emptyDir", "persistentVolumeClaim"):
            return folder.chmod(0o777)
        group = self.spec.get("securityContext", {}).get("fsGroup", 0)
        # As the kubelet lays them out: links into a folder that is replaced whole.
        (fresh := folder / f"..at-{os.urandom(4).hex()}").mkdir()
        for source in volume[kind]["sources"] if kind == "projected" else [{kind: volume[kind]}]:
            for name, content in self._files(*next(iter(source.items()))).items():
                (fresh / name).write_bytes(content)
                os.chown(fresh / name, 0, group)
                (fresh / name).chmod(volume[kind]["defaultMode"])
                with suppress(FileExistsError):
                    (folder / name).symlink_to(f"..data/{name}")
        stale = list(folder.glob("..at-*"))
        stale.remove(fresh)
        (folder / "..next").symlink_to(fresh.name)
        (folder / "..next").replace(folder / "..data")
        for each in stale:
            shutil.rmtree(each)
        return None

    def _files(self, kind, source):
        if kind == "serviceAccountToken":
            token = self.cluster.token(self.pod, source.get("audience"))
            return {source["path"]: token.encode()}
        if kind == "downwardAPI":
            return {each["path"]: self._field(each).encode() for each in source["items"]}
        data = self._data(kind, source.get("name") or source["secretName"])
        if "items" in source:
            return {each["path"]: data[each["key"]] for each in source["items"]}
        return data

    def _data(self, kind, name):
        data = self.cluster.get(f"{kind.lower()}s", name, self.namespace)["data"]
        decode = base64.b64decode if kind == "secret" else str.encode
        return {key: decode(value) for key, value in data.items()}

    def _field(self, source):
        value = self.pod["metadata"].get(source["fieldRef"]["fieldPath"].partition(".")[2], {})
        if isinstance(value, dict):
            return "\n".join(f"{key}={json.dumps(text)}" for key, text in sorted(value.items()))
        return value

    def _command(self, container, command):
        variables = {"PATH": PATH, "PYTHONPATH": str(ROOT), "HOME": "/"}
        variables |= {"KUBERNETES_SERVICE_HOST": NODE, "KUBERNETES_SERVICE_PORT": "443"}

        def expand(text):
            def replace(found):
                return variables.get(found[1], found[0]) if found[1] else "$"

            return re.sub(r"\$\$|\$\((\w+)\)", replace, text)

        for source in container.get("envFrom", ()):
            data = self._data("secret", source["secretRef"]["name"])
            variables |= {key: value.decode() for key, value in data.items()}
        for each in container.get("env", ()):
            source = each.get("valueFrom")
            variables[each["name"]] = (
                self._field(source) if source else expand(each.get("value", ""))
            )
        own = map(expand, [*container.get("command", ()), *container.get("args", ())])
        walls, user = self._walls(container), self._user(container)
        return [*walls, "--", program("setpriv"), *user, "--", *(command or own)], variables

    def _walls(self, container):
        words = ["--unshare-pid", "--unshare-ipc", "--as-pid-1", "--die-with-parent"]
        words += ["--proc", "/proc", "--dev", "/dev"]
        writable = not container["securityContext"].get("readOnlyRootFilesystem")
        words += ["--perms", "1777", "--tmpfs", "/tmp"] if writable else []
        mounts = [("--ro-bind-try", path, path) for path in _IMAGE]
        mounts += [("--ro-bind", self.folder / f, f"/etc/{f}") for f in ("hosts", "resolv.conf")]
        for each in container.get("volumeMounts", ()):
            how = "--ro-bind" if each.get("readOnly") else "--bind"
            mounts.append((how, self.folder / each["name"], each["mountPath"]))
        # Parents first, since this repository may lie below a volume's path, such as /tmp.
        for how, source, target in sorted(mounts, key=lambda mount: Path(mount[2])):
            words += ["--dir", str(Path(target).parent), how, str(source), target]
        return [*words, "--remount-ro", "/", "--chdir", container.get("workingDir", "/")]

    def _user(self, container):
        context = self.spec.get("securityContext", {}) | container["securityContext"]
        assert context["capabilities"]["drop"] == ["ALL"]
        added = "".join(f",+{name.lower()}" for name in context["capabilities"].get("add", ()))
        return [
            *("--reuid", str(context["runAsUser"]), "--regid", str(context["runAsGroup"])),
            *("--groups", str(context.get("fsGroup", context["runAsGroup"]))),
            *("--bounding-set", f"-all{added}", "--inh-caps", "-all", "--pdeathsig", "KILL"),
            *([] if context["allowPrivilegeEscalation"] else ["--no-new-privs"]),
        ]
