#!/bin/bash
# Builds the programs of a Debian 13 host, with libvirt 11 and QEMU 10. A lab host mounts them as its /usr.
set -euo pipefail
. "$(dirname "$0")/common.sh"

[ ! -d "$BANLIEUE_LAB_DEBIAN13" ] || exit 0
say "building a Debian 13 host (a few minutes, once)"
packages=(
  dnsmasq-base iproute2 iptables libvirt-clients libvirt-daemon nftables openssh-client openssh-server openssl
  libvirt-daemon-driver-{interface,network,qemu,secret,storage,storage-logical,storage-rbd}
  mount openvswitch-switch ovmf qemu-block-extra qemu-system-x86 qemu-utils swtpm swtpm-tools
)
root=$BANLIEUE_LAB_DEBIAN13.partial
as_root rm -rf "$root"
as_root unshare --mount mmdebstrap --quiet --variant=apt --include="${packages[*]}" \
  --dpkgopt=force-unsafe-io trixie "$root" "deb $(debian_mirror) trixie main"
as_root mv "$root" "$BANLIEUE_LAB_DEBIAN13"
