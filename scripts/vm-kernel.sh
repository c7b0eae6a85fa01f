#!/bin/sh
# Unpack a kernel, its 9p and virtio modules and a static busybox from Debian's packages into
# .tools/vm, for the tests of the qemu runtime. Nothing is installed on the machine.
set -eu

target="$PWD/.tools/vm"
command -v apt-get >/dev/null && [ "$(dpkg --print-architecture)" = amd64 ] || exit 0
ls "$target"/boot/vmlinuz* >/dev/null 2>&1 && exit 0

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
cd "$scratch"
[ "$(id -u)" != 0 ] || apt-get update -qq
kernel=$(apt-cache depends linux-image-amd64 | awk '/Depends/ {print $2}')
if ! apt-get download -qq busybox-static "$kernel"; then
    echo "Could not fetch a kernel, so the tests of the qemu runtime will skip." >&2
    exit 0
fi
mkdir -p "$target"
dpkg -x busybox-static_*.deb "$target"
dpkg-deb --fsys-tarfile linux-image-*.deb | tar x -C "$target" --wildcards \
    './boot/vmlinuz*' '*/modules.builtin' '*/9p*' '*/virtio*' '*/netfs*' '*/fscache*' '*failover*'
