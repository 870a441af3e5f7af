#!/bin/bash
# Builds VMware's simulator and its client into the cache. Only Debian's source package has them.
set -euo pipefail
. "$(dirname "$0")/common.sh"

PACKAGE=golang-github-vmware-govmomi
MODULE=github.com/vmware/govmomi

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

mirror=$(debian_mirror)
[ -n "$mirror" ] || die "vcsim and govc are built from Debian's packages; here, put them on PATH (go install $MODULE/{vcsim,govc}@v0.24.2)"
private_apt "$mirror" bookworm
apt-get -qq "${private[@]}" source --download-only $PACKAGE
apt-get -qq "${private[@]}" download golang-1.19-{go,src} golang-github-{google-uuid,kr-pretty,kr-text,rogpeppe-go-internal}-dev
for package in ./*.deb; do dpkg-deb -x "$package" go; done

export GOROOT=$work/go/usr/lib/go-1.19 GOPATH=$work/go/usr/share/gocode GOCACHE=$work/cache
mkdir -p "$GOPATH/src/$MODULE"
tar -xf ${PACKAGE}_*.orig.tar.* -C "$GOPATH/src/$MODULE" --strip-components 1
GO111MODULE=off CGO_ENABLED=0 GOFLAGS='' "$GOROOT/bin/go" build -o built/ $MODULE/{vcsim,govc}
mv built/* "$BANLIEUE_LAB_CACHE/bin/"
