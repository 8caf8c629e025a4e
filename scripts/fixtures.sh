#!/bin/bash
# Builds the Debian root that the end-to-end tests run real software on, as a
# folder, an EROFS disk and a tar file under out/fixtures, and then the images.
. "$(dirname "$0")/lib.sh"
. scripts/debian-root.sh

suite=bookworm
packages=(python3 python3-pip git gcc libc6-dev make curl ca-certificates nodejs postgresql
	runc util-linux procps iproute2 libcap2-bin busybox-static)
fixtures=$out/fixtures

build() {
	local mirror=$1 stage=$fixtures/stage
	local root=$stage/debian
	rm -rf "$stage"
	debian_root "$root" "$suite" "$mirror" "${packages[@]}"
	mkfs.erofs --quiet "$stage/debian.img" "$root"
	tar -C "$root" --numeric-owner --xattrs --xattrs-include='*' --sort=name -cf "$stage/debian.tar" .
	rm -rf "$fixtures/debian"
	mv -f "$stage"/debian{,.img,.tar} "$fixtures/"
	rmdir "$stage"
}

if [ "${1:-}" = --build ]; then
	umask 022
	build "$2"
	exit
fi

lock fixtures
key=$(cat scripts/{fixtures,debian-root}.sh | digest)
if is_current fixtures "$key" "$fixtures"/debian{,.img,.tar}; then exec scripts/fixture-images.sh; fi
say "Building the tests' Debian root in out/fixtures (a few minutes, once)"
build_as_root scripts/fixtures.sh "$work/fixtures.log"
mark_current fixtures "$key"
exec scripts/fixture-images.sh
