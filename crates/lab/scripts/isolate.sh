#!/bin/bash
# Runs a command as root in a new lab: its own network, mounts and processes, with no link to this
# machine's network. All state is in memory under /run/lab, so when the command ends, however it
# ends, the kernel removes everything. Only the logs stay.
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/common.sh"

if [ $$ != 1 ]; then
  [ -d "$BANLIEUE_LAB_IMAGES" ] || die "the lab is not set up; run make setup"
  logs=$BANLIEUE_LAB_CACHE/logs/${BANLIEUE_LAB_NAME:-test}
  as_root rm -rf "$logs"
  mkdir -p "$logs"
  status=0 cgroup=banlieue-lab-$$
  # A node's cgroups are the one thing that the kernel leaves.
  trap 'as_root find /sys/fs/cgroup -depth -type d \( -name $cgroup -o -path "*/$cgroup/*" \) -delete 2>/dev/null || true' EXIT
  as_root env BANLIEUE_LAB_CGROUP=$cgroup unshare --net --mount --uts --ipc --pid --fork --kill-child --mount-proc \
    "$SCRIPTS/isolate.sh" "$logs" "$@" || status=$?
  [ $status = 0 ] || say "the logs are in $logs"
  exit $status
fi

logs=$1
shift
# Mounting cgroup2 with other options would change them for the whole machine.
BANLIEUE_LAB_CGROUP_OPTIONS=$(findmnt -n -o FS-OPTIONS -t cgroup2 | sed -n 1p || true)
export BANLIEUE_LAB_CGROUP_OPTIONS
umount -l /sys
mount -t sysfs sysfs /sys
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/lab
mount -t tmpfs -o mode=755 tmpfs /run/lab
mkdir /run/lab/{logs,images}
mount --bind "$logs" /run/lab/logs
mount --bind -o ro "$BANLIEUE_LAB_IMAGES" /run/lab/images
# Hosts see what tests mount here later.
mount --make-shared /run/lab

ip link set lo up
ip link add lab0 address 02:00:0a:d5:00:01 type bridge
ip address add 10.213.0.1/24 dev lab0
ip link set lab0 up
echo 1 >/proc/sys/net/ipv4/ip_forward

# The guests' network that spans the hosts. Each host's bridge br0 is a part of it.
ip link add guests0 address 02:00:0a:d7:00:01 type bridge
ip address add 10.215.0.1/24 dev guests0
ip link set guests0 up
dnsmasq --conf-file=/dev/null --pid-file= --user=root --port=0 --interface=guests0 --bind-interfaces \
  --no-ping --dhcp-range=10.215.0.10,10.215.0.250 --dhcp-leasefile=/run/lab/guests0.leases

unset KUBECONFIG LIBVIRT_DEFAULT_URI SSH_AUTH_SOCK {http,https}_proxy {HTTP,HTTPS}_PROXY
HOME=/run/lab exec tini -- "$@"
