#!/bin/bash
# Stands in for LVM's commands, which need a device-mapper that the lab's kernel may lack. It is called
# by their names. The one volume group is `shm`, since libvirt looks for a group's devices in /dev/GROUP.
# Each logical volume is a loop device, and a new one is not blank, as on a real disk.
set -euo pipefail
backing=/var/lib/lvm-volumes
name=${*: -1} && name=${name##*/}

case ${0##*/} in
  pvs) echo '  /dev/null shm' ;;
  vgs) echo "  $((100 << 30)):$((90 << 30))" ;;
  lvs)
    for file in "$backing"/*; do
      [ -e "$file" ] || continue
      size=$(stat -c %s "$file")
      echo "  ${file##*/}##id$(stat -c %i "$file")#/dev/null(0)#linear#1#$size#4194304#$size#-wi-a-----"
    done
    ;;
  lvcreate)
    [ "$1 $3 $5" = '--name -L shm' ] || exit 3
    mkdir -p $backing
    truncate -s "$4" "$backing/$2"
    for mib in 0 900; do
      [ $((mib << 10)) -ge "${4%K}" ] || echo "someone's secret" | dd of="$backing/$2" bs=1M seek=$mib conv=notrunc status=none
    done
    device=$(losetup --find --show "$backing/$2")
    cp -a "$device" "/dev/shm/$2"
    # A loop device that is detached while it is open goes with its last user, and so with the lab.
    exec 4<"$device"
    losetup --detach "$device"
    setsid sleep infinity </dev/null &>/dev/null &
    ;;
  lvextend)
    truncate -s "${2^^}" "$backing/$name"
    losetup --set-capacity "/dev/shm/$name"
    ;;
  lvremove) rm "$backing/$name" "/dev/shm/$name" ;;
esac
