#!/bin/bash
# usage: demo.sh up BINARY_FOLDER | down
set -euo pipefail
. "$(dirname "$(readlink -f "$0")")/common.sh"

# The detached lab says here that it is up.
NEWS=$BANLIEUE_LAB_CACHE/demo.fifo

up() {
  local binaries=$1 line
  if ! demo_pid >/dev/null; then
    say "starting a Kubernetes control plane, a libvirt host and banlieue"
    rm -f "$NEWS"
    mkfifo "$NEWS"
    as_root setsid --fork env BANLIEUE_LAB_NAME=demo "$SCRIPTS/demo.sh" serve "$binaries"
    read -r line <"$NEWS" || true
    rm "$NEWS"
    [ "$line" = up ] || die "the lab did not start: $(cat "$BANLIEUE_LAB_CACHE/demo.log")"
  fi
  "$SCRIPTS/enter.sh" "$binaries/banlieue-lab" demo
}

# The lab's first process learns its outside id from the /proc that it had before its own.
serve() {
  exec </dev/null >"$NEWS" 2>"$BANLIEUE_LAB_CACHE/demo.log"
  # shellcheck disable=SC2016 # for the inner shell
  exec 8</proc "$SCRIPTS/isolate.sh" bash -c \
    'read -r _ _ _ first _ </dev/fd/8/self/stat && echo "$first" >"$0" && exec "$@" 8<&-' \
    "$DEMO_PID_FILE" "$1/banlieue-lab" serve "$1/banlieue"
}

down() {
  local pid
  if pid=$(demo_pid); then
    as_root kill -KILL "$pid"
    as_root tail --pid "$pid" -s 0.05 -f /dev/null
    say "the demo is gone"
  else
    say "the demo is not running"
  fi
  [ ! -e "$BANLIEUE_LAB_CACHE/logs/demo" ] || as_root rm -rf "$BANLIEUE_LAB_CACHE/logs/demo"
  rm -f "$DEMO_PID_FILE" "$BANLIEUE_LAB_CACHE/demo.log"
}

"$@"
