"""Package registries with one package each. Both are answers for an `Upstream`."""

import base64
import gzip
import hashlib
import io
import json
import tarfile
import zipfile

from tests.support.upstream import reply


def python_index(name, source):
    """The simple repository API, at `/simple`. The package is one module, which holds `source`."""
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": source,
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD"))
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    wheel, filename = buffer.getvalue(), f"{name}-1.0-py3-none-any.whl"
    link = f"/files/{filename}#sha256={hashlib.sha256(wheel).hexdigest()}"
    page = f'<!DOCTYPE html><html><body><a href="{link}">{filename}</a></body></html>'
    return _pages(
        {
            f"/simple/{name}/": reply(page, headers={"Content-Type": "text/html"}),
            f"/files/{filename}": reply(wheel),
        }
    )


def npm_registry(url, name, source):
    """`name` is scoped, as in `@acme/greeting`, so the slash in its address is escaped."""
    manifest = {"name": name, "version": "1.0.0"}
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for path, text in {"package.json": json.dumps(manifest), "index.js": source}.items():
            member = tarfile.TarInfo(f"package/{path}")
            member.size = len(text.encode())
            archive.addfile(member, io.BytesIO(text.encode()))
    tarball, path = buffer.getvalue(), f"/{name}/-/package-1.0.0.tgz"
    integrity = "sha512-" + base64.b64encode(hashlib.sha512(tarball).digest()).decode()
    version = manifest | {"dist": {"tarball": url + path, "integrity": integrity}}
    listing = {"name": name, "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": version}}
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    return _pages(
        {
            "/" + name.replace("/", "%2f"): reply(
                gzip.compress(json.dumps(listing).encode()), headers=headers
            ),
            path: reply(tarball),
        }
    )


def _pages(replies):
    def answer(request, _wire):
        whole = replies.get(request.target) or reply(status=404)
        return b"".join(whole.partition(b"\r\n\r\n")[:2]) if request.method == "HEAD" else whole

    return answer
