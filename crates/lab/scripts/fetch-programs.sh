#!/bin/bash
# Puts the lab's programs in the cache, unless PATH has a version that serves.
# Servers are unpacked, not installed, so that no service starts on this machine.
set -euo pipefail
. "$(dirname "$0")/common.sh"

KUBERNETES_VERSION=1.34.3
# Selectable fields on custom resources are stable from here on.
KUBERNETES_OLDEST=1.32
HELM_VERSION=4.2.0
HELM_OLDEST=3.14
ETCD_VERSION=3.5.21
# With 3.4, a watch that names no resource version times out.
ETCD_OLDEST=3.5
SEAWEEDFS_VERSION=4.18
PYTHON_PACKAGES=(fakepve==0.5.0 pyvmomi==9.1.1.0 mypy==2.5.0 ruff==0.17.8 sushy-tools==2.2.0 vncdotool==1.4.2)

cache=$BANLIEUE_LAB_CACHE
mkdir -p "$cache/bin"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

# at_least VERSION COMMAND...: whether the command prints that version or a later one.
at_least() {
  local oldest=$1 found
  shift
  found=$("$@" 2>/dev/null | grep -oE '[0-9]+\.[0-9]+' | sed -n 1p) || return 1
  dpkg --compare-versions "$found" ge "$oldest"
}

# unpack PACKAGE [APT_OPTION...]
unpack() {
  local package=$1
  shift
  apt-get -qq "$@" download "$package" 2>/dev/null || {
    as_root apt-get -qq update
    apt-get -qq "$@" download "$package"
  }
  dpkg-deb -x "$package"_*.deb "$cache/unpacked"
}

fetch_etcd() {
  local mirror release=etcd-v$ETCD_VERSION-linux-amd64
  mirror=$(debian_mirror)
  if [ -n "$mirror" ]; then
    # Debian 13's build also runs on Debian 12.
    private_apt "$mirror" trixie
    unpack etcd-server "${private[@]}"
    ln -sf "$cache/unpacked/usr/bin/etcd" "$cache/bin/"
  else
    local from=https://github.com/etcd-io/etcd/releases/download/v$ETCD_VERSION
    curl -fsSL -O "$from/$release.tar.gz" -O "$from/SHA256SUMS"
    sha256sum --check --ignore-missing --quiet SHA256SUMS
    tar -xzf "$release.tar.gz" -C "$cache/bin" --strip-components 1 "$release/etcd"
  fi
}

conda=$(type -P micromamba mamba conda | sed -n 1p || true)

# from_conda_forge FOLDER PACKAGE...
from_conda_forge() {
  rm -rf "${cache:?}/$1"
  "$conda" create -q -y -p "$cache/$1" --override-channels -c conda-forge "${@:2}" >/dev/null
}

fetch_helm() {
  local archive=helm-v$HELM_VERSION-linux-amd64.tar.gz
  if [ -n "$conda" ]; then
    from_conda_forge helm "kubernetes-helm=$HELM_VERSION"
    ln -sf "$cache/helm/bin/helm" "$cache/bin/"
  else
    curl -fsSL -O "https://get.helm.sh/$archive" -O "https://get.helm.sh/$archive.sha256sum" ||
      die "cannot download helm; put it on PATH, or install micromamba"
    sha256sum --check --quiet "$archive.sha256sum"
    tar -xzf "$archive" -C "$cache/bin" --strip-components 1 linux-amd64/helm
  fi
}

fetch_seaweedfs() {
  if [ -n "$conda" ]; then
    from_conda_forge seaweedfs "seaweedfs=$SEAWEEDFS_VERSION"
    ln -sf "$cache/seaweedfs/bin/weed" "$cache/bin/"
  else
    curl -fsSL -O "https://github.com/seaweedfs/seaweedfs/releases/download/$SEAWEEDFS_VERSION/linux_amd64.tar.gz" ||
      die "cannot download SeaweedFS; put weed on PATH, or install micromamba"
    tar -xzf linux_amd64.tar.gz -C "$cache/bin" weed
  fi
}

# link_unpacked PROGRAM [NAME]: puts an unpacked program on the lab's PATH.
link_unpacked() {
  ln -sf "$(find "$cache/unpacked" -type f -name "$1" -path '*bin/*' | sed -n 1p)" "$cache/bin/${2:-$1}"
}

fetch_kubernetes() {
  local program
  if [ -n "$conda" ]; then
    from_conda_forge kubernetes kubernetes-{server,node,client}"=$KUBERNETES_VERSION"
    for program in "$@"; do ln -sf "$cache/kubernetes/bin/$program" "$cache/bin/"; done
    return
  fi
  for program in "$@"; do
    local from=https://dl.k8s.io/release/v$KUBERNETES_VERSION/bin/linux/amd64/$program
    curl -fsSL -O "$from" -O "$from.sha256" ||
      die "cannot download $program; put it on PATH, or install micromamba"
    echo "$(cat "$program.sha256")  $program" | sha256sum --check --quiet
    install "$program" "$cache/bin/"
  done
}

if ! at_least $ETCD_OLDEST etcd --version; then
  say "fetching etcd"
  fetch_etcd
fi

# One program that does not serve brings them all, so that their versions agree.
servers=(kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy)
for server in "${servers[@]}"; do
  if ! at_least $KUBERNETES_OLDEST "$server" --version || ! command -v kubectl >/dev/null; then
    say "fetching Kubernetes $KUBERNETES_VERSION"
    fetch_kubernetes "${servers[@]}" kubectl
    break
  fi
done

if ! at_least $HELM_OLDEST helm version --short; then
  say "fetching helm"
  fetch_helm
fi

if ! at_least $SEAWEEDFS_VERSION weed version; then
  say "fetching SeaweedFS"
  fetch_seaweedfs
fi

if [ ! -e "$cache/bin/ovs-vsctl" ]; then
  say "fetching Open vSwitch"
  unpack openvswitch-switch
  link_unpacked ovs-vsctl
fi

for pair in age:age,age-keygen rclone:rclone openssh-server:sshd runc:runc containerd:containerd,ctr,containerd-shim-runc-v2; do
  IFS=, read -r -a programs <<<"${pair#*:}"
  if ! command -v "${programs[0]}" >/dev/null; then
    say "fetching ${pair%:*}"
    unpack "${pair%:*}"
    for program in "${programs[@]}"; do link_unpacked "$program"; done
  fi
done

if ! command -v haproxy >/dev/null; then
  say "fetching HAProxy"
  unpack haproxy
  # Its libraries differ between releases.
  for package in $(apt-get -s install --no-install-recommends haproxy | awk '$1 == "Inst" && $2 ~ /^lib/ { print $2 }'); do
    unpack "$package"
  done
  printf '#!/bin/sh\nLD_LIBRARY_PATH="%s" exec "%s" "$@"\n' "$cache/unpacked/usr/lib/x86_64-linux-gnu" "$cache/unpacked/usr/sbin/haproxy" >"$cache/bin/haproxy"
  chmod +x "$cache/bin/haproxy"
fi

if [ ! -e "$cache/bin/static-busybox" ]; then
  say "fetching the node's network plugins and its pause program"
  unpack containernetworking-plugins
  unpack busybox-static
  link_unpacked busybox static-busybox
fi

if [ "$(cat "$cache/python/packages" 2>/dev/null)" != "${PYTHON_PACKAGES[*]}" ]; then
  say "fetching ${PYTHON_PACKAGES[*]}"
  python3 -m venv --clear "$cache/python"
  "$cache/python/bin/pip" install --quiet --disable-pip-version-check "${PYTHON_PACKAGES[@]}"
  ln -sf "$cache"/python/bin/{fakepve,mypy,ruff,sushy-emulator,vncdo} "$cache/bin/"
  # A link would lose the environment.
  printf '#!/bin/sh\nexec "%s" "$@"\n' "$cache/python/bin/python" >"$cache/bin/lab-python"
  chmod +x "$cache/bin/lab-python"
  echo "${PYTHON_PACKAGES[*]}" >"$cache/python/packages"
fi

if ! command -v vcsim >/dev/null || ! command -v govc >/dev/null; then
  say "building vcsim and govc (a minute or two, once)"
  "$SCRIPTS/build-vcsim.sh"
fi
