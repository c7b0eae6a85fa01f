#!/bin/sh
# Install the Debian packages that the tests and benchmarks drive. That takes root; without it,
# the tests that need one of these skip and say so.
set -eu

missing=""
while read -r program package; do
    command -v "$program" >/dev/null || missing="$missing $package"
done <<LIST
curl curl
git git
patch patch
unshare util-linux
wget wget
ssh openssh-client
sshd openssh-server
node nodejs
npm npm
javac default-jdk-headless
nginx nginx-light
squid squid-openssl
bwrap bubblewrap
nft nftables
ip iproute2
chromium chromium
podman podman
runc runc
runsc runsc
qemu-system-x86_64 qemu-system-x86
LIST

[ -n "$missing" ] || exit 0
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    apt-get update -qq
    # shellcheck disable=SC2086
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends $missing
else
    echo "Some tests will skip. To run them all, install:$missing" >&2
fi
