#!/bin/bash
# Gets everything the lab needs. Does nothing when it is all there.
set -euo pipefail
. "$(dirname "$0")/common.sh"

# shellcheck source=/dev/null
system=$(. /etc/os-release 2>/dev/null && echo "$ID ${VERSION_ID:-} $(uname -m)") || system=$(uname -sm)
case $system in
  'debian 1'[23]' x86_64' | 'ubuntu 2'[46]'.04 x86_64') ;;
  *) die "the lab sets itself up on Debian 12 and 13 and Ubuntu 24.04 and 26.04, on x86_64; this is '$system'. 'make check' needs only Rust." ;;
esac

mkdir -p "$BANLIEUE_LAB_CACHE/logs"
exec 9>"$BANLIEUE_LAB_CACHE/setup.lock"
flock 9

"$SCRIPTS/install-packages.sh"
"$SCRIPTS/fetch-programs.sh"
if [ ! -d "$BANLIEUE_LAB_IMAGES" ]; then
  say "building guest images from Debian's packages (a few minutes, once)"
  as_root unshare --mount "$SCRIPTS/build-images.sh"
fi
