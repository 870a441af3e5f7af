#!/bin/bash
# Puts etcd, Kubernetes and sshd in the cache, unless PATH has a version that serves.
# Servers are unpacked, not installed, so that no service starts on this machine.
set -euo pipefail
. "$(dirname "$0")/common.sh"

KUBERNETES_VERSION=1.34.3
# Selectable fields on custom resources are stable from here on.
KUBERNETES_OLDEST=1.32
ETCD_VERSION=3.5.21
# With 3.4, a watch that names no resource version times out.
ETCD_OLDEST=3.5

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
    # Debian 13's build also runs on Debian 12. Private lists keep it out of the system's apt.
    mkdir -p lists/partial archives/partial
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >sources.list
    local private=(-o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
      -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o "APT::Sandbox::User=$(id -un)")
    apt-get -qq "${private[@]}" update
    unpack etcd-server "${private[@]}"
    ln -sf "$cache/unpacked/usr/bin/etcd" "$cache/bin/"
  else
    local from=https://github.com/etcd-io/etcd/releases/download/v$ETCD_VERSION
    curl -fsSL -O "$from/$release.tar.gz" -O "$from/SHA256SUMS"
    sha256sum --check --ignore-missing --quiet SHA256SUMS
    tar -xzf "$release.tar.gz" -C "$cache/bin" --strip-components 1 "$release/etcd"
  fi
}

fetch_kubernetes() {
  local client program
  client=$(type -P micromamba mamba conda | sed -n 1p || true)
  if [ -n "$client" ]; then
    rm -rf "$cache/kubernetes"
    "$client" create -q -y -p "$cache/kubernetes" --override-channels -c conda-forge \
      "kubernetes-server=$KUBERNETES_VERSION" "kubernetes-client=$KUBERNETES_VERSION" >/dev/null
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

if ! at_least $KUBERNETES_OLDEST kube-apiserver --version ||
  ! at_least $KUBERNETES_OLDEST kube-controller-manager --version ||
  ! at_least $KUBERNETES_OLDEST kubectl version --client; then
  say "fetching Kubernetes $KUBERNETES_VERSION"
  fetch_kubernetes kube-apiserver kube-controller-manager kubectl
fi

if ! command -v sshd >/dev/null; then
  say "fetching sshd"
  unpack openssh-server
  ln -sf "$cache/unpacked/usr/sbin/sshd" "$cache/bin/"
fi
