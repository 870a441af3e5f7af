#!/bin/bash
# usage: node.sh KUBECONFIG IMAGE_ARCHIVE
# A Kubernetes node inside the lab: containerd, kubelet and kube-proxy, with the image loaded. It
# prints "ok" once they are started, and ends with its pods when standard input closes.
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/common.sh"
kubeconfig=$1 image=$2
state=/run/lab/node address=10.213.0.2 pods=10.244.0.0/24

cgroup_v1_controllers() { awk -F: '$2 ~ /cpu|memory|devices|freezer|blkio|pids/ { print $2 }' /proc/self/cgroup; }

mount_cgroups() {
  local controllers name
  if [ -z "$(cgroup_v1_controllers)" ]; then
    mount -t cgroup2 -o "${BANLIEUE_LAB_CGROUP_OPTIONS:-rw}" cgroup2 /sys/fs/cgroup
    return
  fi
  mount -t tmpfs tmpfs /sys/fs/cgroup
  for controllers in $(cgroup_v1_controllers); do
    mkdir "/sys/fs/cgroup/$controllers"
    mount -t cgroup -o "$controllers" cgroup "/sys/fs/cgroup/$controllers"
    for name in ${controllers//,/ }; do [ -e "/sys/fs/cgroup/$name" ] || ln -s "$controllers" "/sys/fs/cgroup/$name"; done
  done
}

# The kubelet takes over a whole hierarchy, so it is given one of its own. isolate.sh removes it.
enter_own_cgroup() {
  local controllers parent parents=() file
  mount_cgroups
  for controllers in $(cgroup_v1_controllers); do
    parents+=("/sys/fs/cgroup/$controllers$(awk -F: -v c="$controllers" '$2 == c { print $3 }' /proc/self/cgroup)")
  done
  for parent in "${parents[@]:-/sys/fs/cgroup}"; do
    mkdir "$parent/$BANLIEUE_LAB_CGROUP"
    for file in "$parent"/cpuset.{cpus,mems}; do
      [ ! -e "$file" ] || cat "$file" >"$parent/$BANLIEUE_LAB_CGROUP/${file##*/}"
    done
    echo $$ >"$parent/$BANLIEUE_LAB_CGROUP/cgroup.procs"
  done
  umount -R /sys/fs/cgroup
}

make_private_file_system() {
  local setting
  mount_cgroups
  if [ -e /sys/fs/cgroup/cgroup.controllers ]; then
    # In version 2, a cgroup that hands controllers down may hold no process.
    mkdir /sys/fs/cgroup/init
    echo 1 >/sys/fs/cgroup/init/cgroup.procs
    sed -E 's/[a-z_]+/+&/g' /sys/fs/cgroup/cgroup.controllers >/sys/fs/cgroup/cgroup.subtree_control
  fi
  mkdir -p "$state"/{lib,run/lab,cni} /run/lab/logs/node
  mount --bind "$state/lib" /var/lib
  mount --bind /run/lab/logs/node /var/log
  mount --rbind /run/lab "$state/run/lab"
  mount --rbind "$state/run" /run
  # The kubelet rewrites these settings of the whole machine. It gets copies.
  for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
    kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
    echo "${setting#*=}" >"/run/sysctl.$(basename "${setting%=*}")"
    mount --bind "/run/sysctl.$(basename "${setting%=*}")" "/proc/sys/${setting%=*}"
  done
  mount --make-rshared /
  hostname node
}

start_containerd() {
  cat >cni/lab.conflist <<END
{"cniVersion": "1.0.0", "name": "lab", "plugins": [{"type": "bridge", "bridge": "cni0", "isDefaultGateway": true,
 "ipam": {"type": "host-local", "ranges": [[{"subnet": "$pods"}]]}}]}
END
  cat >containerd.toml <<END
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:1"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$BANLIEUE_LAB_CACHE/unpacked/usr/lib/cni"
conf_dir = "$state/cni"
END
  containerd --config containerd.toml >/var/log/containerd.log 2>&1 &
  install -D "$BANLIEUE_LAB_CACHE/bin/static-busybox" pause/sleep
  # Tests run its other commands in pods.
  cp pause/sleep pause/busybox
  mkdir pause/bin
  for program in sh nc grep; do ln -s /busybox pause/bin/$program; done
  "$SCRIPTS/../../../deploy/build-oci.sh" pause localhost/pause:1 pause.tar /sleep 2147483647
  timeout 60 sh -c 'until ctr version >/dev/null 2>&1; do sleep 0.1; done'
  ctr -n k8s.io images import pause.tar
  ctr -n k8s.io images import "$image"
}

start_kubelet() {
  cat >kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: cgroupfs
failCgroupV1: false
failSwapOn: false
oomScoreAdj: 0
resolvConf: ""
volumePluginDir: $state/flex
# Only the lab can reach this node.
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
# No image can be pulled again.
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi, nodefs.available: "0%", imagefs.available: "0%"}
END
  kubelet --config kubelet.yaml --kubeconfig "$kubeconfig" --node-ip $address >/var/log/kubelet.log 2>&1 &
  kube-proxy --kubeconfig "$kubeconfig" --proxy-mode nftables --cluster-cidr $pods --conntrack-max-per-core 0 \
    --oom-score-adj 0 >/var/log/kube-proxy.log 2>&1 &
}

case ${STAGE:-outside} in
  outside)
    join_lab_network node $address $pods
    STAGE=first exec ip netns exec node unshare --mount --propagation slave --uts --ipc --pid --fork --kill-child \
      --mount-proc "$SCRIPTS/node.sh" "$@"
    ;;
  first)
    enter_own_cgroup
    STAGE=inside exec unshare --cgroup "$SCRIPTS/node.sh" "$@"
    ;;
esac
make_private_file_system
cd "$state"
start_containerd
start_kubelet
echo ok
cat >/dev/null
