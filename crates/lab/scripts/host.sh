#!/bin/bash
# usage: host.sh NUMBER keep-kvm|hide-kvm own|debian13
# A libvirt host inside the lab, at 10.213.0.NUMBER. Its network "default", 10.214.NUMBER.0/24, is its
# own; its bridge br0, 10.215.0.0/24, spans all hosts. It has this machine's libvirt, or Debian 13's.
# It takes commands on standard input: "start" and "stop" for libvirtd, or any of the shell's. It answers
# "ok" to each, and ends with everything on it when that input closes.
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/common.sh"
number=$1 kvm=$2 system=$3
name=host$number state=/run/lab/host$number address=10.213.0.$number

if [ $$ != 1 ]; then
  join_lab_network "$name" "$address" "10.214.$number.0/24"
  ip link add "$name-guests" master guests0 up type veth peer name eth1 netns "$name"
  ip -n "$name" link add br0 up type bridge
  ip -n "$name" link set eth1 master br0 up
  exec ip netns exec "$name" unshare --mount --propagation slave --uts --pid --fork --kill-child --mount-proc \
    "$SCRIPTS/host.sh" "$@"
fi

make_private_file_system() {
  local folder
  mkdir -p "$state"/{etc,etc-work,run/{lab,lock,sshd},lib/libvirt/images,cache} "/run/lab/logs/$name/libvirt/qemu"
  mount -t overlay overlay -o "lowerdir=/etc,upperdir=$state/etc,workdir=$state/etc-work" /etc
  for folder in lib cache; do mount --bind "$state/$folder" "/var/$folder"; done
  mount --bind "/run/lab/logs/$name" /var/log
  mount --rbind /run/lab "$state/run/lab"
  mount --rbind "$state/run" /run
  if [ "$system" = debian13 ]; then
    mount --bind -o ro "$BANLIEUE_LAB_DEBIAN13/usr" /usr
    rm /etc/ld.so.cache
    PATH=/usr/sbin:/usr/bin:$PATH
    hash -r
  fi

  hostname "$name"
  rm -rf /etc/{hosts,resolv.conf,libvirt}
  printf '127.0.0.1 localhost\n%s %s\n' "$address" "$name" >/etc/hosts
  touch /etc/resolv.conf
  mkdir /etc/libvirt
  sed -i -E '/^(libvirt-qemu|libvirt|ops|sshd):/d' /etc/{passwd,group,shadow}
  printf '%s\n' libvirt-qemu:x:64055:64055::/:/bin/false 'ops:*:64056:64056::/:/bin/sh' \
    sshd:x:64057:64057::/:/bin/false >>/etc/passwd
  printf '%s\n' libvirt-qemu:x:64055: libvirt:x:64056: >>/etc/group
  grep -q '^kvm:' /etc/group || echo kvm:x:64058: >>/etc/group

  # QEMU runs unprivileged, as on real hosts, so that wrong owners and modes show.
  if [ -e /dev/kvm ]; then
    if [ "$kvm" = keep-kvm ]; then
      mknod "$state/kvm" c 10 232
      chown libvirt-qemu "$state/kvm"
    else
      install -m 600 /dev/null "$state/kvm"
    fi
    mount --bind "$state/kvm" /dev/kvm
  fi
}

new_certificate=(openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 30)

# make_authority PATH: writes PATH.crt and PATH.key.
make_authority() {
  "${new_certificate[@]}" -subj /CN=lab-ca -addext keyUsage=keyCertSign -keyout "$1.key" -out "$1.crt"
}

# issue AUTHORITY server|client CERTIFICATE KEY
issue() {
  "${new_certificate[@]}" -CA "$1.crt" -CAkey "$1.key" -subj "/CN=$2" -addext basicConstraints=CA:FALSE \
    -addext "subjectAltName=IP:$address" -addext "extendedKeyUsage=$2Auth" -out "$3" -keyout "$4"
}

# The QEMUs of two hosts check each other, so one authority serves the whole lab.
make_qemu_keys() {
  local side authority=/run/lab/qemu-ca
  {
    flock 4
    [ -e $authority.crt ] || make_authority $authority
  } 4>$authority.lock
  mkdir -p qemu-tls /etc/pki
  cp $authority.crt qemu-tls/ca-cert.pem
  for side in server client; do issue $authority $side qemu-tls/$side-{cert,key}.pem; done
  chown -R libvirt-qemu qemu-tls
  rm -rf /etc/pki/{qemu,libvirt-migrate}
  ln -s "$state/qemu-tls" /etc/pki/qemu
}

make_keys() {
  local side kind
  make_authority ca
  for side in server client; do issue ca $side $side.crt $side.key; done
  for kind in ed25519 ecdsa; do ssh-keygen -q -t $kind -N '' -f "host_$kind"; done
  ssh-keygen -q -t ed25519 -N '' -f id_ed25519
  # An RSA key is slow to generate, so one serves the whole lab.
  {
    flock 4
    [ -e /run/lab/id_rsa.pub ] || ssh-keygen -q -t rsa -b 2048 -N '' -f /run/lab/id_rsa
  } 4>/run/lab/id_rsa.lock
  cp -p /run/lab/id_rsa{,.pub} .
  cat id_*.pub >authorized_keys
}

configure_libvirt() {
  install -D "$SCRIPTS/qemu.sh" /run/bin/qemu-system-x86_64
  cat >/etc/libvirt/libvirtd.conf <<END
host_uuid = "6f1c1c5e-7a0b-4d3e-9a11-$(printf %012d "$number")"
listen_addr = "$address"
listen_tcp = 1
listen_tls = 1
auth_tcp = "none"
auth_unix_ro = "none"
auth_unix_rw = "none"
unix_sock_group = "libvirt"
unix_sock_rw_perms = "0770"
ca_file = "$state/ca.crt"
cert_file = "$state/server.crt"
key_file = "$state/server.key"
max_clients = 100
max_workers = 40
log_outputs = "3:file:/var/log/libvirtd.log"
END
  cat >/etc/libvirt/qemu.conf <<END
user = "libvirt-qemu"
group = "libvirt-qemu"
swtpm_user = "root"
swtpm_group = "root"
security_driver = "none"
cgroup_controllers = []
namespaces = []
remember_owner = 0
END
  # Debian 13 has it in a package of its own.
  if command -v virtlogd >/dev/null; then
    echo 'max_size = 65536' >/etc/libvirt/virtlogd.conf
    virtlogd --daemon </dev/null 3>&-
  else
    echo 'stdio_handler = "file"' >>/etc/libvirt/qemu.conf
  fi
}

# Port 2222 plays a hardened host, which forwards nothing.
start_sshd() {
  local sshd helper options=()
  sshd=$(readlink -f "$(command -v sshd)")
  # Newer releases have helpers, which are not where an unpacked sshd expects them.
  for helper in Session Auth; do
    local path=${sshd%/sbin/sshd}/lib/openssh/sshd-${helper,}
    [ ! -x "$path" ] || options+=(-o "Sshd${helper}Path=$path" -o PerSourcePenalties=no)
  done
  options+=(-f /dev/null -E /var/log/sshd.log -h "$state/host_ed25519" -h "$state/host_ecdsa" -o PidFile=none
    -o "AuthorizedKeysFile=$state/authorized_keys" -o StrictModes=no -o PasswordAuthentication=no)
  "$sshd" "${options[@]}" -p 22
  "$sshd" "${options[@]}" -p 2222 -o DisableForwarding=yes
}

# A guest is one thread among the control planes' dozens. Where the kernel does not share processors
# by session, as in a container, it would get a tenth of one and take minutes to boot.
start_libvirtd() {
  PATH=/run/bin:$PATH nice -n -7 libvirtd --daemon --listen </dev/null
  virsh -q -c qemu:///system version >/dev/null
}

define_defaults() {
  cat >network.xml <<END
<network>
  <name>default</name><forward mode='open'/><bridge name='virbr0' stp='off' delay='0'/><dns enable='no'/>
  <ip address='10.214.$number.1' prefix='24'><dhcp><range start='10.214.$number.100' end='10.214.$number.250'/></dhcp></ip>
</network>
END
  virsh -q -c qemu:///system 'net-define network.xml; net-autostart default; net-start default;
    pool-define-as default dir --target /var/lib/libvirt/images; pool-autostart default; pool-start default'
}

# The bridge ovsbr0, in user space, since the kernel may lack Open vSwitch's module.
start_open_vswitch() {
  local root=$BANLIEUE_LAB_CACHE/unpacked
  [ "$system" = own ] || root=
  mkdir /run/openvswitch
  ovsdb-tool create ovs.db "$root/usr/share/openvswitch/vswitch.ovsschema"
  ovsdb-server ovs.db --remote=punix:/run/openvswitch/db.sock --pidfile --detach --no-chdir </dev/null
  ovs-vsctl --no-wait init
  "$root/usr/lib/openvswitch-switch/ovs-vswitchd" --pidfile --detach --log-file=/var/log/ovs.log -vconsole:off </dev/null
  ovs-vsctl add-br ovsbr0 -- set bridge ovsbr0 datapath_type=netdev
}

stand_in_for_lvm() {
  local command
  mkdir sbin sbin-work
  for command in pvs vgs vgscan vgchange lvs lvcreate lvchange lvextend lvremove; do install "$SCRIPTS/lvm.sh" sbin/$command; done
  mount -t overlay overlay -o lowerdir=/usr/sbin,upperdir=sbin,workdir=sbin-work /usr/sbin
  mount -t tmpfs -o mode=755 lvm /dev/shm
}

# This shell is the first process of the host's own PID namespace, so only the host's processes are killed.
power_off() {
  ip link set eth0 down
  kill -KILL -1 || true
  while pgrep --ignore-ancestors --runstates D,R,S . >/dev/null; do sleep 0.05; done
  rm -rf /run/libvirt/* /run/{libvirtd,virtlogd}.pid
  ip link delete virbr0 2>/dev/null || true
}

power_on() {
  configure_libvirt
  start_sshd
  start_libvirtd
  ip link set eth0 up
  ip route replace default via 10.213.0.1
}

exec 3>&1 >&2
make_private_file_system
cd "$state"
make_keys
make_qemu_keys
configure_libvirt
start_sshd 3>&-
start_libvirtd 3>&-
define_defaults
echo ok >&3
while read -r command; do
  case $command in
    start) start_libvirtd 3>&- ;;
    stop)
      pid=$(cat /run/libvirtd.pid)
      kill "$pid"
      tail --pid "$pid" -s 0.05 -f /dev/null
      ;;
    *) eval "$command" 3>&- </dev/null ;;
  esac
  echo ok >&3
done
