#!/bin/bash
# A Ceph cluster of one node, in memory, with the pool vms and the user libvirt. It prints "ok KEY"
# when it is up, and ends when its standard input closes.
set -euo pipefail
state=/run/lab/ceph address=10.213.0.1 id=5f0c1b1e-7a0b-4d3e-9a11-000000000001
export CEPH_CONF=$state/ceph.conf
trap 'kill $(jobs -p)' EXIT

mkdir -p $state/{mon,mgr,osd,modules}
cat >$CEPH_CONF <<END
[global]
fsid = $id
mon host = v1:$address:6789
public addr = $address
ms bind msgr2 = false
keyring = $state/keyring
run dir = $state
admin socket =
log file = /run/lab/logs/ceph-\$name.log
mon cluster log to file = false
mon data = $state/mon
mon data avail crit = 0
mgr data = $state/mgr
mgr module path = $state/modules
mgr initial modules =
mgr stats period = 1
osd data = $state/osd
osd objectstore = memstore
memstore device bytes = 200000000000
osd pool default size = 1
osd crush chooseleaf type = 0
END

exec 3>&1 >&2
new_key() { ceph-authtool $state/keyring --gen-key -n "$@"; }
ceph-authtool --create-keyring $state/keyring
new_key mon. --cap mon 'allow *'
for name in client.admin mgr.a osd.0; do new_key $name --cap mon 'allow *' --cap osd 'allow *' --cap mgr 'allow *'; done
new_key client.libvirt --cap mon 'profile rbd' --cap osd 'profile rbd pool=vms' --cap mgr 'profile rbd pool=vms'
monmaptool --create --fsid $id --addv a "[v1:$address:6789]" $state/monmap
ceph-mon -i a --mkfs --monmap $state/monmap
cp $state/keyring $state/mon/keyring
ceph-mon -i a -f 3>&- &
ceph-mgr -i a -f 3>&- &
ceph osd create $id
ceph-osd -i 0 --mkfs --osd-uuid $id --no-mon-config
ceph-osd -i 0 -f 3>&- &
ceph osd pool create vms 8
rbd pool init vms
# libvirt takes the pool's size from the manager, which hears of it a moment later.
until ceph df --format json | grep -q '"total_bytes":[1-9].*"name":"vms"'; do sleep 0.5; done
echo "ok $(ceph-authtool $state/keyring -p -n client.libvirt)" >&3
cat >/dev/null
