#!/bin/bash
# usage: upgrade.sh COMMIT FOLDER COMMAND...
# Runs COMMAND with BANLIEUE_BINARY and BANLIEUE_CHART naming those of a released commit, which is
# unpacked and built in FOLDER. RELEASED_BINARY may name a binary that is already built.
set -euo pipefail
commit=$1 folder=$2/$1
shift 2

if [ ! -d "$folder" ]; then
  mkdir -p "$folder.partial"
  git archive "$commit" | tar -x -C "$folder.partial"
  mv "$folder.partial" "$folder"
fi
if [ -z "${RELEASED_BINARY:-}" ]; then
  (cd "$folder" && cargo build --locked --package banlieue --target-dir target)
fi
BANLIEUE_BINARY=$(realpath -e "${RELEASED_BINARY:-$folder/target/debug/banlieue}")
export BANLIEUE_BINARY BANLIEUE_CHART=$folder/deploy/helm/banlieue BANLIEUE_LAB_NAME=upgrade
exec "$@"
