# shellcheck shell=bash
# Paths and helpers that every lab script shares.

SCRIPTS=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
export BANLIEUE_LAB_CACHE=${BANLIEUE_LAB_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/banlieue-lab}
export PATH=$BANLIEUE_LAB_CACHE/bin:$PATH:/usr/sbin:/sbin

# Images are keyed by their recipe, so an edit rebuilds them.
recipe_hash=$(cat "$SCRIPTS/build-images.sh" "$SCRIPTS"/guest/* | sha256sum | cut -c1-12)
export BANLIEUE_LAB_IMAGES=$BANLIEUE_LAB_CACHE/images-$recipe_hash
export BANLIEUE_LAB_DEBIAN13=$BANLIEUE_LAB_CACHE/debian13

say() { printf 'lab: %s\n' "$*" >&2; }

die() {
  say "$*"
  exit 1
}

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  else
    command -v sudo >/dev/null || die "this step needs root, and sudo is not installed: $1"
    sudo env PATH="$PATH" BANLIEUE_LAB_CACHE="$BANLIEUE_LAB_CACHE" \
      http_proxy="${http_proxy:-}" https_proxy="${https_proxy:-}" \
      REFERENCE_DATA="${REFERENCE_DATA:-}" BANLIEUE_LIVE="${BANLIEUE_LIVE:-}" SEED="${SEED:-}" \
      GOGC="${GOGC:-}" BANLIEUE_LAB_KVM="${BANLIEUE_LAB_KVM:-}" BANLIEUE_LAB_HOSTS="${BANLIEUE_LAB_HOSTS:-}" \
      BANLIEUE_BINARY="${BANLIEUE_BINARY:-}" BANLIEUE_CHART="${BANLIEUE_CHART:-}" \
      BANLIEUE_IMAGE="${BANLIEUE_IMAGE:-}" BANLIEUE_LAB_PATIENCE="${BANLIEUE_LAB_PATIENCE:-}" "$@"
  fi
}

# The Debian mirror that apt is set up with; nothing on other distributions.
debian_mirror() {
  # shellcheck disable=SC2016 # apt expands the field
  apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# private_apt MIRROR SUITE: sets `private` to the options for an apt of one Debian release, whose
# lists are in the working directory and not the system's.
private_apt() {
  mkdir -p lists/partial archives/partial
  printf "%s [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $1 $2 main\n" deb deb-src >sources.list
  private=(-o "Dir::Etc::SourceList=$PWD/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::status=/dev/null
    -o "Dir::State::Lists=$PWD/lists" -o "Dir::Cache=$PWD" -o "APT::Sandbox::User=$(id -un)")
  apt-get -qq "${private[@]}" update
}

# join_lab_network NAME ADDRESS SUBNET: a network namespace on the lab's bridge, routing SUBNET.
join_lab_network() {
  ip netns add "$1"
  ip link add "$1" master lab0 up type veth peer name eth0 netns "$1"
  ip -n "$1" link set lo up
  ip -n "$1" link set eth0 up
  ip -n "$1" address add "$2/24" dev eth0
  ip -n "$1" route add default via 10.213.0.1
  ip netns exec "$1" sh -c 'echo 1 >/proc/sys/net/ipv4/ip_forward'
  ip route add "$3" via "$2"
}

DEMO_PID_FILE=$BANLIEUE_LAB_CACHE/demo.pid

# The id of the demo's first process, if that id still is the demo's.
demo_pid() {
  local pid
  pid=$(cat "$DEMO_PID_FILE" 2>/dev/null) && grep -qsaF "$DEMO_PID_FILE" "/proc/$pid/cmdline" && echo "$pid"
}
