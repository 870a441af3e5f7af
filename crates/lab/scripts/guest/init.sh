#!/bin/busybox sh
# shellcheck shell=dash
# PID 1 of the tiny guest. It mounts the seed at /seed and takes only its host name from it.
/bin/busybox --install -s /bin
export PATH=/bin:/sbin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
while read -r module; do insmod "/modules/$module"; done </modules/order

mkdir -p /etc/acpi/PWRF
ln -s /sbin/shutdown /etc/acpi/PWRF/00000080
acpid

for drive in /dev/sr*; do
  mount -r -t iso9660 "$drive" /seed 2>/dev/null || continue
  [ -e /seed/meta-data ] && break
  umount /seed
done
[ -e /seed/meta-data ] && hostname "$(sed -n 's/.*"local-hostname": *"\([^"]*\)".*/\1/p' /seed/meta-data)"

ip link set lo up
for link in /sys/class/net/eth*; do
  ip link set "${link##*/}" up
  udhcpc -f -T 1 -t 30 -i "${link##*/}" -s /etc/dhcp >/dev/null 2>&1 &
done

echo 'tiny guest is up'
while :; do
  for port in /sys/class/virtio-ports/*; do
    grep -qs guest_agent "$port/name" && qemu-ga -t /run -p "/dev/${port##*/}"
  done
  sleep 0.3
done
