#!/bin/bash
# Installs the distribution packages that the lab needs.
set -euo pipefail
. "$(dirname "$0")/common.sh"

# libvirt-daemon-system is left out: it would put a default network on this machine.
packages=(
  build-essential ca-certificates ceph-mgr ceph-mon ceph-osd cpio curl debian-archive-keyring dnsmasq-base dosfstools
  e2fsprogs fdisk iproute2 iptables isolinux libvirt-clients libvirt-daemon libvirt-daemon-driver-{qemu,storage-rbd}
  libseccomp2 libwrap0 libxdp1 mmdebstrap mtools nftables openssh-client openssl openvswitch-common ovmf
  python3-venv qemu-block-extra qemu-system-x86 qemu-utils shellcheck swtpm swtpm-tools syslinux syslinux-common tini xorriso
  xz-utils zstd
)
# Only newer releases have these.
newer_packages=(libvirt-daemon-driver-{interface,network,secret,storage,storage-logical} libwtmpdb0)

installed_version() {
  dpkg-query -W -f '${db:Status-Status} ${Version}\n' "$1" 2>/dev/null | sed -n 's/^installed //p'
}
candidate_version() { apt-cache policy "$1" | sed -n 's/^ *Candidate: \([0-9].*\)/\1/p'; }

find_missing() {
  missing=()
  for package in "${packages[@]}"; do
    [ -n "$(installed_version "$package")" ] || missing+=("$package")
  done
  for package in "${newer_packages[@]}"; do
    [ -n "$(installed_version "$package")" ] || [ -z "$(candidate_version "$package")" ] || missing+=("$package")
  done
}

find_missing
[ ${#missing[@]} -gt 0 ] || exit 0
as_root apt-get -qq update
find_missing

options=(-y -qq --no-install-recommends -o DPkg::Lock::Timeout=600)
utils=$(installed_version qemu-utils || true)
emulator=$(candidate_version qemu-system-x86)
if [ -n "$utils" ] && dpkg --compare-versions "$utils" gt "$emulator"; then
  say "qemu-utils $utils conflicts with this release's QEMU and will be downgraded to $emulator"
  if [ -t 0 ]; then
    read -r -p 'lab: go on? [y/N] ' answer
    [ "$answer" = y ] || die "nothing was changed; install a qemu-system-x86 that matches qemu-utils"
  fi
  missing+=("qemu-utils=$emulator")
  options+=(--allow-downgrades)
fi

say "installing ${missing[*]}"
as_root env DEBIAN_FRONTEND=noninteractive apt-get install "${options[@]}" "${missing[@]}" >/dev/null
