#!/bin/bash
# usage: build-image.sh BINARY NAME:TAG ARCHIVE
# banlieue's image: a statically linked binary and this machine's CA roots.
set -euo pipefail
root=$(mktemp -d)
trap 'rm -rf "$root"' EXIT

install -s "$1" "$root/banlieue"
install -D -m 644 "${SSL_CERT_BUNDLE:-/etc/ssl/certs/ca-certificates.crt}" "$root/etc/ssl/certs/ca-certificates.crt"
"$(dirname "$0")/build-oci.sh" "$root" "$2" "$3" /banlieue
